"""What a dry run learns from a look at the data: sizes, vocabulary, batch and workers."""

from collections import Counter

import numpy as np
import pytest

from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.runtime.pools import Capacity, Nodes
from raycap.stages import survey
from raycap.stages.dry_run import check_run, describe
from raycap.storage import Location
from tests.datasets import TINY_RUN, image_bytes, write_tar


def write_shards(folder, sizes, mode="w"):
    image, ending = image_bytes(), ".tar" if mode == "w" else ".tar.gz"
    for number, size in enumerate(sizes):
        members = {}
        for key in (f"{number}-{n:04}" for n in range(size)):
            members |= {f"{key}.png": image, f"{key}.txt": b"a red dog on a boat"}
        write_tar(folder / f"{number:03}{ending}", members.items(), mode)


def checked(tmp_path, **settings):
    config = load_config("default", TINY_RUN | settings)
    run = RunFolder.named(Location.of(tmp_path / "runs"), "run")
    return check_run(str(tmp_path / "data"), config, run, False, ())


def test_shards_without_a_manifest_are_counted_from_a_few_beginnings(tmp_path, monkeypatch):
    write_shards(tmp_path / "data", [200] * 10 + [100] * 10)
    monkeypatch.setattr(survey, "_SAMPLE_IMAGES", 400)
    found = checked(tmp_path, **{"data.val": 100, "data.test": 0.2}).survey
    assert sum(len(head.samples) for head in found.heads) == 400
    assert found.is_estimate and found.images == pytest.approx(3000, rel=0.05)
    assert found.sizes["val"] == 100 and found.sizes["test"] == round(0.2 * found.images)
    assert found.word_counts["skeleton"]["dog"] == pytest.approx(found.sizes["train"], abs=1)


def test_small_shards_are_counted_exactly(tmp_path):
    write_shards(tmp_path / "data", [30, 7, 13], "w:gz")
    found = checked(tmp_path).survey
    assert not found.is_estimate and found.sizes == {"train": 40, "val": 5, "test": 5}


def test_the_vocabulary_of_much_text_follows_from_a_little():
    words = np.random.default_rng(0).zipf(1.8, 2_000_000).astype(str)
    seen, whole = Counter(words[:40_000].tolist()), Counter(words.tolist())
    guessed = survey.extrapolate_counts(seen, 50)
    assert len(whole) > 5 * len(seen)
    for threshold in (1, 5, 30):
        kept = [sum(n >= threshold for n in x.values()) for x in (guessed, whole)]
        assert kept[0] == pytest.approx(kept[1], rel=0.25)


def test_a_closed_vocabulary_does_not_grow():
    assert survey.extrapolate_counts(Counter(dog=4, cat=2), 100) == {"dog": 400, "cat": 200}


def test_the_plan_has_the_batch_rate_and_workers_of_the_whole_data(tmp_path):
    write_shards(tmp_path / "data", [30])
    run = checked(tmp_path, **{"train.phases.0.learning_rate": 0.001})
    run.survey.sizes["train"] = 20_000
    plan = describe(run, Capacity((Nodes(8, 1, count=4),)))["plan"]
    assert plan["batch_size"] == 64 and plan["learning_rate"] == {"joint": 0.0028}
    assert plan["train"] == "1 GPU worker"
    batch, workers = plan["reasons"]
    assert "the batch is 64 instead of 8" in batch and "on 4 GPU workers" in workers
