"""A family from outside raycap goes through every stage and command with no change to them."""

import json
from pathlib import Path

import pytest
import requests
import torch
from safetensors.torch import load_file

import raycap
from raycap.models.base import model_class
from raycap.models.folder import ModelFolder
from raycap.recipes import load_config
from raycap.storage import Location
from tests.datasets import image_bytes, plan_of, prepared_index, write_files
from tests.served import serving, tiny_model
from tests.training.runner import Killed, run
from tests.web.test_report import Page

TEXTS = {"red": "Röte, at -10°C!", "blue": "Blue: McAvoy's iPad."}
LEARNED = {"from_image.weight", "from_image.bias", "head.weight", "head.bias"}
REWARD = {"name": "reward", "objective": "self_critical", "learning_rate": 1e-5, "epochs": 1}
SETTINGS = {
    "model.family": "toy",
    "encoder": {"name": "mean colours", "size": 16, "grid": 2},
    "train.batch_size": 2,
    "train.phases": [{"epochs": 3, "learning_rate": 0.03}, REWARD],
    "tune": {"skeleton_beam": [1, 2], "skeleton_gamma": [0]},
    "evaluate.java": False,
    "resources.workers": 2,
}


@pytest.fixture(scope="module")
def toy(shared_ray, tmp_path_factory):
    files = {}
    for n in range(41):  # 33 train, so the last batch has nothing for the second worker.
        colour = list(TEXTS)[n % 2]
        files |= {f"{n}.png": image_bytes(colour, size=(20 + n, 20)), f"{n}.txt": TEXTS[colour]}
    folder = tmp_path_factory.mktemp("toy")
    return raycap.run(write_files(folder / "data", files), storage=folder, settings=SETTINGS)


def test_it_writes_captions_as_they_were_written(toy, tmp_path, cli):
    assert toy.scores["test"]["Bleu_1"] == pytest.approx(1)
    assert toy.scores["captions"]["seen_in_training"] == 1
    write_files(tmp_path, {f"{colour}.png": image_bytes(colour) for colour in TEXTS})
    blue, red = map(json.loads, cli("caption", toy.path, tmp_path, "--json")[1].splitlines())
    assert {"red": red["caption"], "blue": blue["caption"]} == TEXTS
    assert blue["skeleton"] == ["blue", "mcavoy", "'s", "ipad"] and not any(blue["attributes"])
    assert cli("caption", toy.path, tmp_path, "--attention", tmp_path / "sheets")[0] == 0


def test_no_file_holds_its_frozen_base(toy):
    assert json.loads(Path(toy.model, "model.json").read_text())["family"] == "toy"
    assert load_file(Path(toy.model, "decoder.safetensors")).keys() == LEARNED
    checkpoints = list(Path(toy.path, "checkpoints").rglob("*.safetensors"))
    assert [set(load_file(file)) for file in checkpoints] == [{f"decoder.{x}" for x in LEARNED}] * 2


def test_tune_searches_the_settings_that_it_reads(toy):
    trials = json.loads(Path(toy.path, "tune/results.json").read_text())["all"]
    assert [row["skeleton_beam"] for row in trials] == [1, 2]
    assert "attribute_gamma" not in trials[0]


def test_the_report_and_the_card_describe_it(toy):
    page = Page(Location.of(toy.path) / "report.html")
    assert {"scores", "gallery", "dials", "training", "search"} <= set(page.sections)
    assert not page.map_kinds and not any(tag.get("class") == "gap" for tag in page.all("p"))
    assert "toy captioner on mean colours" in page.text and "“more bytes”" in page.text
    card = Path(toy.model, "README.md").read_text()
    assert "Trained weights" in card and "LSTM" not in card + page.text and "vocabulary" not in card


def test_the_server_offers_its_dial(toy):
    with serving(toy.model) as (url, _):
        about = requests.get(f"{url}/model").json()
        found = requests.post(f"{url}/caption?attention=1", files={"image": image_bytes()}).json()
    assert (about["family"], about["dials"]["skeleton_gamma"]["label"]) == ("toy", "Bytes")
    assert (found["caption"], found["attention"]) == (TEXTS["red"], None)


def test_families_do_not_mix(toy, scenes, tmp_path):
    with pytest.raises(raycap.RaycapError, match="the family toy has no ensembles"):
        raycap.Captioner.load(toy.model, toy.model)
    with pytest.raises(raycap.RaycapError, match="of another family"):
        raycap.Captioner.load(tiny_model("sentence", tmp_path / "model"), toy.model)
    with pytest.raises(raycap.RaycapError, match="of another family, toy"):
        raycap.run(
            scenes, recipe="best", storage=tmp_path, settings={"train.start_from": toy.model}
        )
    with pytest.raises(raycap.RaycapError, match="model: unknown setting 'hidden'"):
        load_config("default", SETTINGS | {"model.hidden": 8})
    with pytest.raises(raycap.RaycapError, match="Choose from: toy, skeleton_key, vlm"):
        load_config("default", {"model.family": "tyo"})


def test_it_resumes_exactly_and_keeps_what_an_earlier_phase_learned(tmp_path, monkeypatch):
    def configure(self, phase, earlier):
        self.from_image.requires_grad_(not earlier)

    monkeypatch.setattr("toy_family.ToyModel.configure", configure)
    more = {"train.phases": [{"epochs": 1}, {"name": "head", "epochs": 1}], "train.batch_size": 8}
    config = load_config("default", SETTINGS | more | {"resources.checkpoint_seconds": 0})
    index = prepared_index(tmp_path / "cache")
    whole, broken = (plan_of(config, index, tmp_path / name) for name in "ab")
    run(whole)
    with pytest.raises(Killed):
        run(broken, kill_after=7)
    run(broken)
    folder = ModelFolder(Location.of(tmp_path / "model"))
    folder.save(broken.best_model(), index.encoder, config.decode)
    loaded = folder.load_model()
    torch.testing.assert_close(loaded.state_dict(), whole.best_model().state_dict(), rtol=0, atol=0)
    first, untrained = (whole.model_before(n).from_image.weight for n in (1, 0))
    assert torch.equal(loaded.from_image.weight, first) and not torch.equal(first, untrained)


def test_the_buffers_of_a_module_that_learns_are_stored():
    config = load_config("default", SETTINGS).model
    model = model_class(config)(config, (4, 3))
    model.norm, model.base.norm = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    model.base.requires_grad_(False)
    assert (
        model.trained_state_dict().keys() == LEARNED | model.norm.state_dict(prefix="norm.").keys()
    )
