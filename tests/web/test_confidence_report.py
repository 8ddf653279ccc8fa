"""From a run's validation images to the confidence that captions, scores and the report show."""

import json

import numpy as np
import pytest

from raycap import Captioner
from raycap.models.folder import ModelFolder
from raycap.stages.report import write_report
from tests.datasets import write_files
from tests.served import noise, tiny_model
from tests.web.test_report import Page
from tests.web.tiny_runs import make_run, write_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("confidence") / "data", val_images=20)


@pytest.fixture(scope="module")
def run(data):
    drafts = write_files(
        data.parent / "new", {"1.png": None, "a.csv": "image,caption\n1.png,A cat"}
    )
    return make_run(
        data, data.parent / "runs", "calibrated", {"data.drafts": str(drafts / "a.csv")}
    )


def test_the_scores_hold_the_confidence_that_captioning_gives(run, data):
    rows = map(json.loads, (data / "captions.jsonl").read_text().splitlines())
    images = [data / row["file_name"] for row in rows if row.get("split") == "test"]
    captions = Captioner.load(run.model.uri).caption(images)
    stored = run.read(run.scores)["confidence"]
    assert stored["calibrated"] and all(found.calibrated for found in captions)
    ranked = np.sort([found.confidence for found in captions])[::-1]
    expected = pytest.approx(ranked.reshape(5, -1).mean(1), abs=0.01)
    assert [fifth["confidence"] for fifth in stored["fifths"]] == expected
    assert ranked[0] > ranked[-1]
    page = Page(write_report(run))
    assert "CIDEr by the share of captions kept" in page.text
    assert "not calibrated" not in page.text


def test_the_report_finds_the_images_of_a_run_with_drafts(run):
    assert run.load_index().size("train") == 17
    assert len(Page(write_report(run)).all("img")) > 24


def test_an_ensemble_and_new_weights_are_uncalibrated(run, tmp_path):
    [found] = Captioner.load(run.model.uri, run.model.uri).caption(noise(0))
    assert not found.calibrated
    own = ModelFolder(run.model)
    copy = own.copy_to(run.place.of(tmp_path / "model"))
    assert Captioner.load(copy.place.uri).caption(noise(0))[0].calibrated
    copy.save(own.load_model(), own.encoder, own.decoding())
    assert not Captioner.load(copy.place.uri).caption(noise(0))[0].calibrated


@pytest.mark.parametrize("name", ["plain", "sentence", "paragraph"])
def test_a_dial_leaves_the_confidence_of_the_same_caption_alone(name, tmp_path):
    captioner = Captioner.load(tiny_model(name, tmp_path / "model"))
    images, gammas = list(map(noise, range(4))), ("skeleton_gamma", "attribute_gamma")
    first, second = (captioner.n_best(images, 3, **dict.fromkeys(gammas, x)) for x in (0.3, 0.4))
    pairs = [(a, b) for x, y in zip(first, second, strict=True) for a in x for b in y]
    same = [(a, b) for a, b in pairs if (a.skeleton, a.attributes) == (b.skeleton, b.attributes)]
    assert same
    for a, b in same:
        assert not a.calibrated and a.score < b.score
        assert 0 < a.confidence == pytest.approx(b.confidence, abs=2e-4)
