"""Splits, copies and word counts in the index, with tasks that run in this process."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.data.cache import DatasetIndex, thumbnails
from raycap.data.readers import open_source
from raycap.data.samples import SPLITS, Entry
from raycap.data.splits import CopyCounts
from raycap.errors import RaycapError
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.ray_dataset import _with_splits
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.stages.evaluate import distinct_ids, untrained_blocks
from raycap.stages.prepare import indexing
from raycap.stages.prepare.ingest import ingest
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.stage import prepare, publish_encoder
from raycap.storage import Location
from tests.datasets import TINY_RUN, InProcess, photo, saved, write_files, write_tar

CONFIG = load_config("default", TINY_RUN)


def write_photos(tar, seeds, size=(96, 72), split=None):
    """A photo's caption names it, and the tar that it is in."""
    members = []
    for seed in seeds:
        fields = {"captions": [f"photo{seed} {tar.stem}"], "split": split}
        members += [(f"{tar.stem}{seed}.jpg", saved(photo(seed).resize(size)))]
        members += [(f"{tar.stem}{seed}.json", json.dumps(fields).encode())]
    write_tar(tar, members)


def planned(folder, cache, legacy=False):
    cache = Location.of(cache)
    encoder = publish_encoder(GridEncoder.from_config(CONFIG.encoder), cache)
    resumed = SimpleNamespace(is_legacy=lambda: legacy)
    sections = CONFIG.data, CONFIG.text, CONFIG.model
    return plan_prepare(
        open_source(str(folder), CONFIG.data).shards, encoder, cache, *sections, resumed
    )


def splits_of(index):
    blocks = [block for split in SPLITS for block in index.blocks(split)]
    return {row.entry.file_name: block.split for block in blocks for row in block.read_parsed()}


@pytest.fixture
def data(tmp_path):
    write_photos(tmp_path / "data/big.tar", range(30))
    write_photos(tmp_path / "data/small.tar", range(30), size=(61, 45))
    return tmp_path / "data"


def inspected(data):
    return {x.file_name: x.split for x in inspect_dataset(str(data), CONFIG.data).entries}


def test_copies_in_other_shards_share_a_split_as_inspect_says(data, tmp_path):
    index = prepare(planned(data, tmp_path / "cache"), InProcess())
    found = splits_of(index)
    assert all(found[f"big{n}.jpg"] == found[f"small{n}.jpg"] for n in range(30))
    assert [index.size(split) for split in SPLITS] == [48, 6, 6]
    assert index.copies == CopyCounts(pictures=30, images=60)
    assert found == inspected(data)


def test_copies_of_stated_test_photos_are_neither_trained_on_nor_counted(data, tmp_path):
    write_photos(data / "stated.tar", range(5), size=(200, 150), split="test")
    index = prepare(planned(data, tmp_path / "cache"), InProcess())
    found = splits_of(index)
    assert len(found) == 55 and "big4.jpg" not in found and index.copies.left_out == 10
    assert "photo4" not in index.all_words() and found == inspected(data)


def test_ingest_and_read_give_a_table_the_splits_that_inspect_shows(tmp_path):
    files = {f"{n}.jpg": saved(photo(n % 20).resize((90 + n, 70))) for n in range(40)}
    rows = [f"{n}.jpg,a photo,{'test' if n < 2 else 'train'}" for n in range(40)]
    data = write_files(
        tmp_path / "data", files | {"t.csv": "\n".join(["image,caption,split", *rows])}
    )
    found = inspected(data)
    assert len(found) == 38 and all(
        found[f"{n}.jpg"] == found[f"{n + 20}.jpg"] for n in range(2, 20)
    )
    ingest(str(data), Location.of(tmp_path / "out"), CONFIG.data)
    assert inspected(tmp_path / "out") == found
    records = _with_splits(open_source(str(data), CONFIG.data), CONFIG.data)
    read = {x.entry.file_name: x.entry.split for x in records}
    assert read == found | {"20.jpg": "train", "21.jpg": "train"}


def test_a_run_that_exists_keeps_its_splits_by_name(data, tmp_path):
    work = planned(data, tmp_path / "cache", legacy=True)
    index = prepare(work, InProcess())
    found = splits_of(index)
    assert any(found[f"big{n}.jpg"] != found[f"small{n}.jpg"] for n in range(30))
    assert work.key != planned(data, tmp_path / "cache").key
    replace(index, letters=None).save(work.cache)  # Stored indexes may have only the rule.
    assert splits_of(DatasetIndex.load(work.cache, work.key)) == found


@pytest.mark.parametrize("legacy", [False, True])
def test_other_data_is_scored_without_copies_of_the_training_images(data, tmp_path, legacy):
    work = planned(data, tmp_path / "cache", legacy)
    index, run = prepare(work, InProcess()), RunFolder(Location.of(tmp_path / "run"))
    run.claim(CONFIG, str(data), work.key, None, overwrite=False)
    write_photos(tmp_path / "other/x.tar", range(20, 35), size=(150, 110))

    def scored(folder):
        other = planned(folder, tmp_path / "cache")
        blocks = untrained_blocks(run, other, prepare(other, InProcess()), InProcess())
        return {row.key for block in blocks for row in block.read_parsed()}

    trained = {name for name, split in splits_of(index).items() if split == "train"}
    unseen = {n for n in range(20, 35) if not trained & {f"big{n}.jpg", f"small{n}.jpg"}}
    assert scored(tmp_path / "other") == {f"x{n}" for n in unseen} and 5 <= len(unseen) < 15
    write_photos(tmp_path / "seen/x.tar", set(range(20, 35)) - unseen)
    with pytest.raises(RaycapError, match="trained on all of these"):
        scored(tmp_path / "seen")


def test_equal_ids_of_test_images_are_told_apart():
    entries = [Entry(image_id, "", []) for image_id in (7, 8, "7", "a")]
    assert distinct_ids(entries) == ["7#1", 8, "7#2", "a"]


def test_a_new_shard_repeats_no_thumbnail_and_no_count(tmp_path, monkeypatch):
    for number, split in enumerate(SPLITS):
        write_photos(tmp_path / f"data/{split}.tar", range(3 * number, 3 * number + 3), split=split)
    prepare(planned(tmp_path / "data", tmp_path / "cache"), InProcess())
    write_photos(tmp_path / "data/new.tar", range(20, 24))
    calls = []
    for module, name in ((thumbnails, "hashes_of"), (indexing, "count_words")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=real: calls.append(f.__name__) or f(*x))
    index = prepare(planned(tmp_path / "data", tmp_path / "cache"), InProcess())
    assert calls == ["hashes_of", "count_words"]
    assert (index.all_words()["train"], index.all_words()["new"]) == (3, 4)
