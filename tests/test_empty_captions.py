"""An empty caption is an error in every way of captioning, whatever the model's family.

`stages/test_start.py` has the evaluation.
"""

from dataclasses import replace

import pytest
import requests
from typer.testing import CliRunner

from raycap import BatchCaptioner, Captioner, RaycapError
from raycap.captioner import load_engine
from raycap.cli import app
from raycap.models.outputs import Hypothesis, non_empty
from raycap.runtime import Pool
from raycap.stages.train import trials
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from tests.datasets import plan_of, prepared_index, small_config
from tests.served import noise, png, serving, tiny_model
from tests.training.runner import run

SEEN, UNSEEN = noise(0), noise(1) // 9


@pytest.fixture
def model(tmp_path):
    return tiny_model("sentence", tmp_path / "model")


def silence(monkeypatch, family, applies):
    """The family's models write a lone full stop for the features that `applies` accepts."""
    generate = family.generate

    def silent(self, features, *arguments):
        found = generate(self, features, *arguments)
        return [
            [replace(one, parts=Decomposition.flat([]), written=" .") for one in captions]
            if applies(row)
            else captions
            for row, captions in zip(features, found, strict=True)
        ]

    monkeypatch.setattr(family, "generate", silent)


def test_a_caption_needs_more_than_spaces_and_punctuation():
    texts = ["", " \n", ".", '"…".', "犬", "7", "🐕", "a."]
    captions = [Hypothesis.of_text(text, 0) for text in texts]
    assert [caption.text for caption in non_empty(captions)] == texts[4:]


def test_that_image_fails_by_name_and_the_others_are_captioned(model, tmp_path, monkeypatch):
    engine = load_engine([model])
    [job] = engine.caption_all([UNSEEN], engine.settings())
    silence(monkeypatch, type(engine.model), lambda row: abs(row - job.features[0]).max() < 0.01)
    images = [png(SEEN), png(UNSEEN)]

    with pytest.raises(RaycapError, match=r"empty caption for images\[1\]"):
        Captioner.load(model).caption(images)

    rows = BatchCaptioner(model, details=True)({"image": images})
    assert rows["caption"][0] and rows["caption"][1] is None and "empty" in rows["error"][1]

    with serving(model) as (url, _):
        answers = [requests.post(f"{url}/caption", files={"image": x}) for x in images]
    assert [x.ok for x in answers] == [True, False] and "empty caption" in answers[1].text

    (photos := tmp_path / "photos").mkdir()
    for name, image in zip(("b.png", "a.png"), images, strict=True):
        (photos / name).write_bytes(image)
    result = CliRunner().invoke(app, ["caption", str(model), str(photos), "--sidecar", "txt"])
    assert result.exit_code == 1 and "a.png: The model wrote an empty caption" in result.stderr
    assert [file.name for file in photos.glob("*.txt")] == ["b.txt"]


def test_only_empty_validation_captions_end_training_but_not_a_search(tmp_path, monkeypatch):
    index = prepared_index(tmp_path / "cache")
    config = small_config(**{"train.batch_size": 8, "train.phases": [{"epochs": 1}]})
    run(training := plan_of(config, index, Location.of(tmp_path / "speaking")))
    silence(monkeypatch, type(training.best_model()), lambda _: True)

    with pytest.raises(RaycapError, match="empty caption for every validation image"):
        run(plan_of(config, index, Location.of(tmp_path / "silent")))

    monkeypatch.setattr("ray.tune.report", (reports := []).append)
    trial = plan_of(config, index, Location.of(tmp_path / "trial/checkpoints"))
    trials._trial({"trial": 1}, lambda *_: trial, Pool(1, 1, 0, 1))
    assert "empty caption for every validation image" in reports[-1]["failure"]
