import json

import pytest

from raycap.config import DecodeConfig, EvaluateConfig
from raycap.data.samples import Entry
from raycap.runs.folder import RunFolder
from raycap.runs.scores import write_counts
from raycap.stages.evaluate.stage import Captioned, score_captions
from raycap.storage import Location


def scored(folder, wrong_every, images=range(60), **changes):
    entries = [Entry(i, f"{i}.png", [f"a dog of kind {i} runs"]) for i in images]
    rows = [
        Captioned(entry, entry.captions[0] if entry.image_id % wrong_every else "a cat")
        for entry in entries
    ]
    scores, counts = score_captions(rows, {"a cat"}, [], DecodeConfig(), EvaluateConfig(java=False))
    run = RunFolder(Location.of(folder))
    run.record.write_json({})
    run.scores.write_json(scores | changes)
    write_counts(run, entries, counts)
    return folder


def test_differences_are_paired_by_image_whatever_their_order(tmp_path, cli):
    same = scored(tmp_path / "same", 2, reversed(range(60)))
    runs = scored(tmp_path / "base", 2), same, scored(tmp_path / "better", 6)
    found = json.loads(cli("compare", *runs, "--json")[1])
    assert found["runs"] == ["base", "same", "better"]
    base, twin, better = found["test"]["CIDEr"]
    assert base["interval"][0] < base["value"] < base["interval"][1]
    assert twin["difference_interval"] == pytest.approx([0, 0], abs=1e-9)
    assert 0 < better["difference_interval"][0] < better["difference"] == pytest.approx(10 / 3)
    seen = [cell["value"] for cell in found["captions"]["seen_in_training"]]
    assert seen == pytest.approx([1 / 2, 1 / 2, 1 / 6])

    lines = cli("compare", *runs, "--markdown")[1].splitlines()
    assert lines[0] == "| Scores | base | same | difference | better | difference |"
    cider = next(line for line in lines if line.startswith("| CIDEr")).split(" | ")
    assert cider[1:5] == ["5.000", "5.000", "+0.000 [+0.000, +0.000]", "8.333"]
    assert cider[5].startswith("+3.333 [+") and cider[5].endswith("* |")


def test_runs_that_cannot_be_paired_are_refused(tmp_path, cli):
    base = scored(tmp_path / "base", 2)
    others = {
        "cannot be paired": [scored(tmp_path / "fewer", 2, range(50))],
        "scored on PTB tokens": [scored(tmp_path / "ptb", 2, tokenizer="PTB")],
        "two runs or more": [],
    }
    for message, runs in others.items():
        status, printed, messages = cli("compare", base, *runs)
        assert (status, printed) == (1, "") and message in messages
