"""`audit.drop` without Ray: its actors and tasks run in this process."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import yaml

from raycap.config import AuditConfig
from raycap.data.cache.filtering import lowest_kept_bin
from raycap.data.images import pixels
from raycap.data.loader import PixelLoader
from raycap.data.shards import find_shards
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.models.vision.siglip import SiglipScorer
from raycap.recipes import load_config
from raycap.stages.prepare.dropping import CaptionFilter
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.stage import prepare, publish_encoder
from raycap.storage import Location
from tests.datasets import TINY_RUN, InProcess, image_bytes, write_table, write_tar

CONFIG = load_config("default", TINY_RUN)
# Each image is another shade of red. One shard has all three splits.
SHARDS = [
    {
        "a": ("train", ["A red wall", "A blue whale"]),
        "b": ("train", ["A green parrot"]),
        "c": ("train", ["Red and blue bricks", "A red door"]),
        "v": ("val", ["A blue sky"]),
        "t": ("test", ["A green field"]),
    },
    {"d": ("train", ["A red car", "red.jpg"]), "e": ("train", ["Red"])},
    {"u": ("test", ["A blue lake"])},
]


@pytest.fixture
def work(tmp_path):
    for number, samples in enumerate(SHARDS):
        members = []
        for key, (split, captions) in samples.items():
            fields = json.dumps({"split": split, "captions": captions}).encode()
            image = image_bytes((255, 0, ord(key) - ord("a")))
            members += [(f"{key}.png", image), (f"{key}.json", fields)]
        write_tar(tmp_path / f"shards/{number}.tar", members)
    shards, cache = find_shards(str(tmp_path / "shards")).shards, Location.of(tmp_path / "cache")
    encoder = publish_encoder(GridEncoder.from_config(CONFIG.encoder), cache)
    return plan_prepare(shards, encoder, cache, CONFIG.data, CONFIG.text, CONFIG.model)


@pytest.fixture
def drop(work, siglip):
    def call(share):
        dropping = CaptionFilter.of(AuditConfig(model=str(siglip), drop=share))
        index, summary = dropping.apply(work, prepare(work, InProcess()), InProcess())
        assert index.key == dropping.key(work) != work.key
        return index, summary

    return call


def captions(index, split):
    return {x.key: x.entry.captions for block in index.blocks(split) for x in block.read().parsed}


def test_the_worst_training_captions_go_and_nothing_else_changes(work, drop):
    index, summary = drop(0.25)
    assert captions(index, "train") == {
        "a": ["A red wall"],
        "c": ["Red and blue bricks", "A red door"],
        "d": ["A red car", "red.jpg"],
        "e": ["Red"],
    }
    assert captions(index, "val") == {"v": ["A blue sky"]}
    assert captions(index, "test") == {"t": ["A green field"], "u": ["A blue lake"]}
    assert "wall" in index.all_words() and not {"whale", "parrot"} & index.all_words().keys()
    assert str(summary).startswith("2 of 8 training captions") and summary.dropped.images == 1
    assert [x.where for x in summary.problems()] == ["audit.drop", "a.png", "b.png"]
    lists = (x.read_bytes() for x in summary.folder.children() if x.name.endswith(".jsonl"))
    assert list(map(json.loads, b"".join(lists).splitlines())) == summary.dropped.worst
    assert len((work.cache / "cosines").files()) == 2  # Not of the shard without training images.

    shards = {x.captions: job.shard for x, job in zip(index.shards, work.jobs, strict=True)}
    live = PixelLoader(shards, partial(pixels, config=CONFIG.encoder))
    blocks = index.blocks("train")
    cached = [row for block in blocks for row in block.read().parsed]
    decoded = [row for block in blocks for row in live.read(block, range(block.count)).parsed]
    assert cached == decoded and sorted(row.key for row in cached) == list("acde")


def test_only_what_is_missing_is_scored_whatever_the_share(work, drop, monkeypatch):
    first, _ = drop(0.25)
    scored, cosines = [], SiglipScorer.cosines
    monkeypatch.setattr(SiglipScorer, "cosines", lambda *x: scored.extend(x[2]) or cosines(*x))
    index, _ = drop(0.5)
    assert sorted(map(len, captions(index, "train").values())) == [1] * 4 and not scored
    assert [x.features for x in index.shards] == [x.features for x in first.shards]
    lost = index.shards[1].captions
    for file in [lost, *(x for x in (work.cache / "cosines").files() if x.name == lost.name)]:
        file.remove()
    assert captions(drop(0.5)[0], "train")["d"] == ["A red car"]
    assert scored == [["A red car", "red.jpg"], ["Red"]]


@pytest.mark.parametrize("share", [0.001, 0.05, 0.5, 0.9999])
def test_the_histogram_drops_what_sorting_would_but_keeps_ties(share):
    bins = np.sort(np.random.default_rng(0).integers(-300, 300, 1000))
    threshold = lowest_kept_bin(Counter(bins.tolist()), share)
    assert threshold == bins[min(round(share * 1000), 999)]


def test_a_dry_run_mentions_it(cli, tmp_path, siglip):
    flags = "--storage", tmp_path / "runs", "--dry-run", "--set", "audit.drop=0.05"
    done = cli(
        "run", write_table(tmp_path / "data", 5), *flags, "--set", "encoder.name=timm/test_vit"
    )
    planned = yaml.safe_load(done.stdout)["plan"]["audit"]
    assert planned.startswith(f"drops 5% of the training captions, by {siglip}")
