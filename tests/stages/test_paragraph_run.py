import json
from pathlib import Path

import pytest

import raycap
from raycap.metrics.scorer import Scorer
from raycap.text.tokens import normalise
from tests.datasets import TINY_RUN


def test_the_sketch_recipe_fine_tunes_tunes_and_scores_paragraphs(
    shared_ray, scenes, tmp_path, cli, monkeypatch
):
    settings = {name: TINY_RUN[name] for name in ("encoder", "model", "text", "evaluate.java")} | {
        "model.decoder": "skeleton",
        "train.batch_size": 8,
        "train.phases.0.epochs": 1,
        "tune": {"skeleton_gamma": [0], "attribute_gamma": [0], "stop_threshold": [0, 1]},
    }
    run = raycap.run(scenes, recipe="sketch-paragraph", storage=tmp_path, settings=settings)
    tuned = json.loads(Path(run.path, "tune/results.json").read_text())
    assert {row["stop_threshold"] for row in tuned["all"]} == {0, 1}
    assert tuned["best"]["Bleu_4"] == max(row["Bleu_4"] for row in tuned["all"])

    rows = map(json.loads, (scenes / "captions.jsonl").read_text().splitlines())
    paragraphs = {row["file_name"]: row["paragraphs"] for row in rows}
    results = json.loads(Path(run.path, "captions-test.json").read_text())
    scorer = Scorer.of_texts([paragraphs[row["image_id"]] for row in results])
    expected = scorer.score([normalise(row["caption"]) for row in results])
    assert run.scores["test"] == pytest.approx(expected) and "named" in run.scores["tags"]

    monkeypatch.setattr("raycap.models.skeleton_key.paragraphs._SECOND_CHOICE_MARGIN", float("inf"))
    flags = ["--stop-threshold", "1", "--sentences", "3", "--json"]
    line = json.loads(cli("caption", run.path, scenes / "images/000000.png", *flags)[1])
    assert line["skeleton"].count(".") == 3 and line["caption"].endswith(".")
