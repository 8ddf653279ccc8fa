import base64
import io
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import requests
from huggingface_hub import ModelCard
from PIL import Image
from typer.testing import CliRunner

from raycap.cli import app
from raycap.config import DataConfig
from raycap.data.shards.shard_set import read_manifest
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.runs.folder import RunFolder
from raycap.stages.prepare.ingest import ingest
from raycap.stages.report import _gather, choose_examples, write_model_card, write_report
from raycap.storage import Location
from raycap.web.dials import RangeSearch
from raycap.web.report.advice import next_steps
from raycap.web.report.glossary import MEANINGS
from tests.served import serving
from tests.web.tiny_runs import KINDS, MARKUP, colour_of, make_run, write_data

SECTIONS = [
    "verdict",
    "scores",
    "confidence",
    "gallery",
    "attention",
    "dials",
    "training",
    "search",
    "inputs",
]


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text, self.source = [], "", report.read_bytes().decode()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    @property
    def sections(self):
        return [section["id"] for section in self.all("section")]

    @property
    def map_kinds(self):
        return {m[1] for i in self.all("img") if (m := re.match(r"(\S+) map of", i["alt"]))}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("report") / "photos")


@pytest.fixture(scope="module")
def original(data):
    run = make_run(data, data.parent / "runs", "tiny")
    write_report(run)
    return run


@pytest.fixture
def run(original, tmp_path):
    """A copy to damage."""
    shutil.copytree(original.place.parent.path, tmp_path / "runs")
    return RunFolder.existing(str(tmp_path / "runs" / "tiny"))


def add_trials(run):
    settings = {"train.phases.0.learning_rate": 0.00123, "model.dropout": 0.25}
    settings |= {"train.batch_size": 16, "model.hidden": 256}
    row = {"settings": settings, "score": 0.987, "failure": None, "finished": False, "epoch": 2}
    rows = [row | {"trial": number} for number in range(3)]
    results = {"format_version": 1, "metric": "CIDEr", "best": rows[1], "all": rows}
    run.search_results.write_json(results)


def test_the_report_holds_every_section_and_the_scores(original):
    page = Page(original.report)
    assert page.sections == SECTIONS
    assert page.map_kinds == {"pre-word", "post-word"}
    for value in original.scores.read_json()["test"].values():
        assert f"{value:.3f}" in page.text
    assert all(f"CIDEr+Pairs by skeleton {name}" in page.text for name in ("γ", "beam"))
    assert "★ 2.000 at skeleton beam 2" in page.text
    assert any(tag.get("class") == "attribute" for tag in page.all("i"))
    assert not any(tag.get("class") == "gap" for tag in page.all("p"))


def test_the_report_and_the_card_give_the_verdict_of_the_scores(original):
    scores = original.scores.read_json()
    text = " ".join(Page(original.report).text.split())
    card = (original.model / "README.md").read_bytes().decode().replace("**", "")
    assert scores["comparisons"].keys() == {"blind", "people"} and len(scores["verdict"]) == 2
    assert all(finding in text and finding in card for finding in scores["verdict"])
    assert scores["blind"]["caption"] in text and scores["blind"]["caption"] not in card


def test_every_score_and_plot_is_explained_and_the_chosen_gamma_stands_with_the_dials(original):
    page = Page(original.report)
    assert all(MEANINGS[name] in page.text for name in ("CIDEr", "BLEU-4", "CIDEr+Pairs"))
    charts = re.findall(r'<figure class="card chart">.*?</figure>', page.source, re.S)
    assert len(charts) == 8 and all(re.search(r'"note after">\w.{30}', x) for x in charts)
    chosen = re.findall(r'<tr class="chosen"><td>(.*?)&nbsp;.*?<td>(.*?)<', page.source)
    assert chosen == [("0", "0.9")] * 4


def test_the_advice_follows_from_the_run(run):
    def advice(outcome):
        scores = run.scores.read_json()
        scores["comparisons"]["blind"]["outcome"] = outcome
        run.scores.write_json(scores)
        return " ".join(next_steps(_gather(run)))

    good, bad = advice("better"), advice("level")
    assert "Widen `tune.skeleton_gamma`" in good and "Widen" not in bad
    assert "raycap audit" in bad and "raycap audit" not in good
    assert "--recipe vlm" in good and "from 16 images" in good
    choice = {"recipe": "best", "reason": "It is quick.", "alternative": "Another is better."}
    run.record.write_json(run.record.read_json() | {"choice": choice})
    assert "Another is better." in advice("better") and "--recipe vlm" not in advice("better")


def test_advice_on_a_setting_names_the_recipe_that_was_chosen(run):
    summary = _gather(run)
    summary.choice = {"recipe": "best", "alternative": ""}
    summary.start = {"kept": True, "score": 0.5, "trained": 0.1}
    assert "`--recipe best --set train.phases.0.learning_rate=" in " ".join(next_steps(summary))


def test_no_english_model_is_advised_for_another_language(run):
    summary = _gather(run)
    german = {"skeleton": {"ein": 40, "hund": 30, "läuft": 30}, "attributes": {}}
    summary.index = replace(summary.index, word_counts=german)
    assert "--recipe vlm" not in " ".join(next_steps(summary))


def test_scores_without_baselines_get_a_report_that_says_so(run):
    added = "blind", "comparisons", "verdict"
    run.scores.write_json({k: x for k, x in run.scores.read_json().items() if k not in added})
    page = Page(write_report(run))
    assert page.sections == SECTIONS and "stored without baselines" in page.text


def test_each_picture_stands_with_its_own_name_caption_score_and_references(original):
    captions = {row["image_id"]: row["caption"] for row in original.test_captions.read_json()}
    scored = {
        r["image_id"]: r["test.CIDEr"][0] for r in original.image_scores.read_json()["images"]
    }
    cards = re.findall(
        r'<figure class="card example">.*?</figure>', Page(original.report).source, re.S
    )
    shown = []
    for card in cards:
        number = int(re.search(r'alt="(\d+) ', card)[1])
        [name] = [name for name in captions if name.startswith(f"{number} ")]
        image = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', card)[1])))
        assert image.width / image.height == 1.5
        assert np.allclose(image.getpixel((9, 9)), colour_of(number), atol=3)
        text = re.sub(r"<.*?>", "", card)
        assert captions[name] in text and f"picture {number} " in text
        assert f"CIDEr {scored[name]:.2f}" in text
        shown.append(scored[name])
    ranked = sorted(scored.values(), reverse=True)
    assert shown == ranked[:8] + ranked[11:19] + ranked[::-1][:8]


def test_markup_stays_text_and_nothing_comes_from_elsewhere(original):
    page = Page(original.report)
    assert f"lost {MARKUP}" in page.text and MARKUP not in page.source
    assert not page.all("script")
    for _, attributes in page.tags:
        assert "onerror" not in attributes
        assert attributes.get("src", attributes.get("href", "#")).startswith(("data:", "#"))


@pytest.mark.parametrize(
    ("kind", "maps"),
    [
        ("flat", {"attention"}),
        ("post-word", {"pre-word", "post-word"}),
        ("no-attention", set()),
        ("one-location", set()),
        ("paragraph", {"topic", "words"}),
        ("transformer", {"attention"}),
    ],
)
def test_every_kind_of_model_is_reported(data, kind, maps):
    run = make_run(data, data.parent / "kinds", kind, KINDS[kind])
    page = Page(write_report(run))
    assert page.sections == SECTIONS and page.map_kinds == maps
    assert ("no attention to show" in page.text) == (not maps)
    assert ("Attribute γ" in page.text) == (kind != "flat")
    assert ModelCard.load(Path(run.model.path, "README.md")).data.eval_results


def test_no_secret_reaches_the_report_or_the_card(run, capsys):
    uri = "s3://AKIASECRET:very/SECRET@bucket/photos?session_token=SECRET"
    config = run.load_config().model_dump()
    config["tracking"] = {"mlflow": "https://host/SECRET", "wandb": "SECRET"}
    config["data"]["images"] = config["train"]["start_from"] = uri
    run.config.write_json(config)
    run.record.write_json(run.record.read_json() | {"data": uri})
    run.problems.write_json([{"where": "https://SECRET@host/a.jpg", "cause": f"not under {uri}"}])
    page = Page(write_report(run))
    assert "s3://bucket/photos" in page.text
    card = (run.model / "README.md").read_bytes().decode()
    assert "SECRET" not in page.source + card + capsys.readouterr().err


def test_without_the_cache_the_scored_captions_remain(run):
    run.test_captions.write_json(
        [x | {"caption": "a red dog"} for x in run.test_captions.read_json()]
    )
    run.cache.remove()
    page = Page(write_report(run))
    assert page.sections == [name for name in SECTIONS if name not in ("attention", "dials")]
    assert "no longer holds" in page.text and not page.all("img")
    assert len([tag for tag in page.all("i") if tag.get("class") == "attribute"]) > 1


def test_without_the_shards_the_references_remain(run):
    (run.cache / "shards").remove()
    page = Page(write_report(run))
    assert "gone or have changed" in page.text and f" {MARKUP}" in page.text
    assert "picture " in page.text and not page.all("img")


@pytest.mark.parametrize(
    "file",
    [
        "scores.json",
        "scores-by-image.json",
        "captions-test.json",
        "tune/results.json",
        "checkpoints/joint/state.json",
        "model/decoder.safetensors",
        "model/encoder/model.safetensors",
    ],
)
def test_a_damaged_file_is_named_and_costs_only_its_part(run, file):
    (run.place / file).write_bytes(b"{")
    page = Page(write_report(run))
    assert "could not be read in full" in page.text and file.split("/")[-2:][0] in page.text
    assert len(page.sections) >= len(SECTIONS) - 2


def test_shards_in_place_are_found_or_given(data, tmp_path):
    shards = Location.of(tmp_path / "shards")
    ingest(str(data), shards, DataConfig(shard_size=8))
    run = make_run(shards, tmp_path / "runs", "sharded")
    assert Page(write_report(run)).sections == SECTIONS
    moved = Location.of(shutil.move(shards.path, tmp_path / "moved"))
    assert not Page(write_report(run)).all("img")
    assert Page(write_report(run, read_manifest(moved).shards)).sections == SECTIONS


def test_a_trained_model_has_a_card_and_a_report_before_any_score(data, tmp_path):
    run = make_run(data, tmp_path, "trained", scored=False)
    write_model_card(run)
    card = ModelCard.load(Path(run.model.path, "README.md"))
    assert "not been scored" in card.text and "not tuned" in card.text
    assert not card.data.eval_results and not run.report.exists()
    page = Page(write_report(run))
    assert page.sections == ["verdict", "gallery", "attention", "dials", "training", "inputs"]
    assert "has not been scored" in page.text


def test_an_unfinished_run_shows_its_curves(run):
    for later in (run.model, run.tune, run.scores):
        later.remove()
    page = Page(write_report(run))
    assert page.sections == ["training", "inputs"] and "has not finished" in page.text
    assert not run.model.exists()


def test_scores_of_earlier_settings_are_marked(run):
    model = ModelFolder(run.model)
    model.save_decoding(model.decoding().updated(skeleton_gamma=3))
    assert "earlier decoding settings" in Page(write_report(run)).text
    assert b"earlier decoding settings" in (run.model / "README.md").read_bytes()


def test_the_settings_are_those_in_use_and_say_where_they_came_from(run):
    add_trials(run)
    text = " ".join(Page(write_report(run)).text.split())
    assert "skeleton_gamma0.0 tuned, was 0.1" in text and "batch_size16 searched" in text
    assert "attribute_gamma0.9 attribute_words" in text


def test_the_dials_are_measured_once_for_the_report_and_the_sliders(run, monkeypatch):
    def served():
        with serving(run.place) as (url, _):
            return requests.get(f"{url}/model").json()

    file, model = run.model / "dials.json", ModelFolder(run.model)
    stored, about = file.read_json(), served()
    assert stored["images"] == 4 and about["dials_measured"]
    assert stored["ranges"] == {name: [x["min"], x["max"]] for name, x in about["dials"].items()}
    with monkeypatch.context() as patch:
        patch.setattr(RangeSearch, "trials", lambda _: pytest.fail("Measured again."))
        assert "Measured on 4 validation images" in Page(write_report(run)).text

    model.save_decoding(model.decoding().updated(skeleton_gamma=3))
    assert not served()["dials_measured"]
    file.write_bytes(b"{")
    assert not served()["dials_measured"]
    write_report(run)
    low, high = file.read_json()["ranges"]["skeleton_gamma"]
    assert low <= 3 <= high


def test_the_card_has_the_scores_and_no_path_or_caption(original, data):
    card = ModelCard.load(Path(original.model.path, "README.md"))
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert results["CIDEr"] == round(original.scores.read_json()["test"]["CIDEr"], 4)
    assert card.data.pipeline_tag == "image-to-text"
    assert "| Training images | 16 |" in card.text and "## Limits" in card.text
    assert str(data.parent) not in card.content and "grass" not in card.content


def test_an_edited_card_is_kept(run, capsys):
    card = run.model / "README.md"
    edited = card.read_bytes().replace(b"tags:", b"license: mit\ntags:")
    card.write_bytes(edited)
    write_model_card(run)
    assert card.read_bytes() == edited and "was edited" in capsys.readouterr().err


def test_the_command_prints_the_reports_place(run, tmp_path):
    before = run.report.read_bytes()
    run.report.remove()
    result = CliRunner().invoke(app, ["report", str(run.place)])
    assert result.stdout.strip() == str(run.report) and run.report.read_bytes() == before
    refused = CliRunner().invoke(app, ["report", str(tmp_path)]).exception
    assert isinstance(refused, RaycapError) and "not a raycap run" in str(refused)


@pytest.mark.parametrize("images", [1, 2, 3, 7, 24, 5000])
def test_the_gallery_is_bounded_and_shows_no_image_twice(images):
    groups = choose_examples(np.random.default_rng(0).integers(3, size=images), images)
    places = [place for group in groups.values() for place in group]
    assert 0 < len(set(places)) == len(places) <= 24


@pytest.mark.browser
def test_in_a_browser_it_asks_for_nothing_and_fits_a_phone(run):
    from playwright.sync_api import sync_playwright

    add_trials(run)
    write_report(run)
    flags = "gpu", "quic", "background-networking", "component-update", "sync"
    arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in flags)]
    chromium = shutil.which("chromium")
    address, asked, complaints = Path(run.report.path).as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (320, 375, 700, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.set_viewport_size({"width": 390, "height": 800})
        hidden = "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"
        assert page.locator(".scroll").evaluate_all(hidden) == [0, 0]
    assert [url for url in asked if not url.startswith("data:")] == [address]
    assert not complaints
