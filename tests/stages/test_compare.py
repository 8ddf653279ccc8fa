import json
import shutil

import numpy as np
import pytest

from raycap.config import DecodeConfig, EvaluateConfig
from raycap.data.cache import CachedSample, DatasetIndex, ShardFiles
from raycap.data.cache.files import write_captions, write_features
from raycap.data.samples import Entry
from raycap.data.splits import SplitRule
from raycap.runs.folder import RunFolder
from raycap.runs.scores import SECTIONS, write_counts
from raycap.stages.evaluate import Captioned, score_captions
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from tests.stored_runs import assert_holds


def cache_references(run, entries):
    files = ShardFiles(*(run.cache / f"{run.place.name}.{x}" for x in ("captions", "features")))
    rows = [CachedSample(str(n), x, [Decomposition.flat([])]) for n, x in enumerate(entries)]
    write_captions(files.captions, rows, [])
    write_features(files.features, [(x.key, np.zeros(1, "f2")) for x in rows], (1, 1), [])
    counts = [[{"test": len(rows)}]]
    index = DatasetIndex(
        run.place.name, [files], counts, SplitRule(), None, run.cache, (1, 1), {}, []
    )
    index.save(run.cache)


def scored(folder, wrong_every, images=range(60), wrong="a cat", **changes):
    entries = [Entry(i, f"{i}.png", [f"a dog of kind {i} runs"], "test") for i in images]
    rows = [
        Captioned(entry, entry.captions[0] if entry.image_id % wrong_every else wrong)
        for entry in entries
    ]
    scores, counts = score_captions(rows, {"a cat"}, [], DecodeConfig(), EvaluateConfig(java=False))
    run = RunFolder(Location.of(folder))
    run.record.write_json({"format_version": 1, "dataset": folder.name})
    run.test_captions.write_json([{"caption": row.caption} for row in rows])
    cache_references(run, entries)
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


def test_runs_with_other_test_sets_compare_as_if_scored_on_the_shared_images(tmp_path, cli):
    def runs(name, before, after):
        # A caption that is partly right, so that CIDEr depends on the rarity of its words.
        pairs = (f"{name}-before", 2, before), (f"{name}-after", 3, after)
        return [scored(tmp_path / x, n, images, "kind 7 of 21 runs") for x, n, images in pairs]

    differing, alike = runs("all", range(30), range(99, 4, -1)), runs("shared", *[range(5, 30)] * 2)
    _, printed, messages = cli("compare", *differing, "--json")
    found, expected = json.loads(printed), json.loads(cli("compare", *alike, "--json")[1])
    assert "(30, 95 images), so the runs are compared on the 25 that all have" in messages
    assert found["test_images"] == [30, 95] and list(found["test"]) == list(expected["test"])
    assert_holds(found, {name: expected[name] for name in ("images", *SECTIONS)})
    assert "25 test images that the runs share" in cli("compare", *differing)[1]

    shutil.rmtree(tmp_path / "cache")
    _, printed, messages = cli("compare", *differing, "--json")
    assert "CIDEr and the share of unique captions are left out" in messages
    assert json.loads(printed)["test"] == {k: x for k, x in found["test"].items() if k != "CIDEr"}


def test_runs_that_cannot_be_paired_are_refused(tmp_path, cli):
    base = scored(tmp_path / "base", 2)
    others = {
        "cannot be paired": [scored(tmp_path / "others", 2, range(59, 90))],
        "scored on PTB tokens": [scored(tmp_path / "ptb", 2, tokenizer="PTB")],
        "two runs or more": [],
    }
    for message, runs in others.items():
        status, printed, messages = cli("compare", base, *runs)
        assert (status, printed) == (1, "") and message in messages
