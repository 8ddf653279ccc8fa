"""What a change to the data costs, in files and bytes, and runs on several datasets."""

import io
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from raycap.config import DataConfig
from raycap.data.shards import read_shard
from raycap.errors import RaycapError
from raycap.runs import RunFolder
from raycap.runs.pruning import prune_cache
from raycap.runtime import Cluster
from raycap.stages.pipeline import run_stages
from raycap.stages.prepare import actors, distill, ingest_dataset
from raycap.stages.prepare.pieces import cut
from raycap.stages.settings import settings_for
from raycap.storage import Location
from raycap.text.distill import Example
from tests.datasets import TINY_RUN, as_flags, write_tar
from tests.stages.test_shared_cache import InProcess
from tests.stored_runs import stamps

FLAGS = as_flags(TINY_RUN | {"data.shard_size": 8})


def photo(seed):
    file = io.BytesIO()
    blocks = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((48, 48)).save(file, "PNG")
    return file.getvalue()


def write_photos(folder, count, seed=0, captions=None):
    """Files that exist stay untouched."""
    folder.mkdir(exist_ok=True)
    lines = []
    for n in range(count):
        if not (folder / f"{n}.png").exists():
            (folder / f"{n}.png").write_bytes(photo(seed + n))
        caption = (captions or {}).get(n, f"a red boat is on the water {seed + n}")
        lines.append(json.dumps({"image": f"{n}.png", "caption": caption}))
    (folder / "captions.jsonl").write_text("\n".join(lines))
    return folder


def write_photo_shard(file, seeds):
    members = [
        member
        for n in seeds
        for member in ((f"{n}.png", photo(n)), (f"{n}.txt", b"a red boat is on the water %d" % n))
    ]
    return write_tar(file, members)


@pytest.fixture
def without_ray(monkeypatch):
    for name in ("start", "require_shared", "map", "tasks", "actors"):
        monkeypatch.setattr(Cluster, name, getattr(InProcess, name))


@pytest.fixture
def prepare(tmp_path, cli, without_ray):
    """Prepares a run. Returns it, and by kind how many files it wrote into the cache."""

    def call(name, *arguments, status=0):
        cache = tmp_path / "runs/cache"
        before = stamps(cache)
        found, _, call.messages = cli(
            "prepare", *FLAGS, "--storage", cache.parent, "--name", name, *arguments
        )
        assert found == status, call.messages
        written = [file for file, stamp in stamps(cache).items() if before.get(file) != stamp]
        call.bytes = sum(file.stat().st_size for file in written)
        kinds = ("tar" if x.suffix == ".tar" else x.relative_to(cache).parts[0] for x in written)
        return RunFolder(Location.of(cache.parent / name)), Counter(kinds)

    return call


def splits_of(run):
    index = run.load_index()
    return {
        row.entry.captions[0]: split
        for split in ("train", "val", "test")
        for block in index.blocks(split)
        for row in block.read_parsed()
    }


@pytest.mark.parametrize("size", [None, 20])
def test_an_added_image_changes_one_shard_whatever_the_size_of_the_data(size):
    hashes = np.random.default_rng(0).integers(2**63, size=20_000, dtype=np.uint64)
    config = DataConfig(shard_size=size)

    def shards(count):
        return {tuple(part) for _, part in cut(hashes[:count], [None] * count, config)}

    for count in (1, 20, 128, 129, 1000, 16_384, 19_999):
        before, after = shards(count), shards(count + 1)
        assert sorted(n for part in after for n in part) == list(range(count + 1))
        assert len(before - after) <= 1 and max(map(len, after)) <= (size or 256)


def test_each_change_to_a_table_costs_its_own_shard(tmp_path, prepare):
    data = write_photos(tmp_path / "data", 60)
    first, written = prepare("first", data)
    shards, whole = len(first.shards()), sum(shard.size for shard in first.shards())
    assert written["tar"] == written["features"] == written["captions"] == shards > 7

    os.utime(data / "3.png", (1, 1))
    assert prepare("first", data)[1] == {"shards": 1} and prepare.bytes < 100
    assert not prepare("first", data)[1]

    write_photos(data, 60, captions={7: "a green boat"})
    before = stamps(tmp_path / "runs")
    prepare("first", data, status=1)
    assert "other data" in prepare.messages and stamps(tmp_path / "runs") == before
    corrected, written = prepare("corrected", data)
    assert (written["tar"], written["captions"], written["features"]) == (1, 1, 0)
    assert "a green boat" in splits_of(corrected) and prepare.bytes < whole / 3

    write_photos(data, 61, captions={7: "a green boat"})
    grown, written = prepare("grown", data)
    assert written["tar"] == written["captions"] == written["features"] <= 2
    assert len(splits_of(corrected).items() - splits_of(grown).items()) <= 2

    (data / "9.png").write_bytes(photo(999))
    assert prepare("edited", data)[1]["features"] == 1
    assert prepare("resplit", data, "--set", "data.val=20")[1].keys() <= {
        "datasets",
        "counts",
        "locks",
    }


def test_splits_that_are_too_large_stop_a_run_before_any_work(tmp_path, prepare):
    data = write_photos(tmp_path / "data", 10)
    assert not prepare("run", data, "--set", "data.val=10", status=1)[1]
    assert "leaves none to train on" in prepare.messages


def test_a_storage_inside_the_data_is_no_part_of_it(tmp_path, prepare):
    prepare("run", write_photos(tmp_path, 10))
    assert not prepare("run", tmp_path)[1]


def test_a_rejected_image_is_named_again_and_used_once_it_is_mended(tmp_path, prepare):
    data = write_photos(tmp_path / "data", 20)
    (data / "4.png").write_text("junk")
    prepare("first", data)
    assert not prepare("first", data)[1] and "captions.jsonl:5" in prepare.messages
    (data / "4.png").write_bytes(photo(4))
    mended, written = prepare("mended", data)
    assert written["tar"] == 1 and mended.load_index().size(None) == 20


def test_a_run_rebuilds_a_lost_cache_but_only_of_its_own_data(tmp_path, prepare):
    data = write_photos(tmp_path / "data", 20)
    run, _ = prepare("run", data)
    before = splits_of(run)
    shutil.rmtree(tmp_path / "runs/cache/shards")
    write_photos(data, 21)
    assert not prepare("run", data, status=1)[1]
    write_photos(data, 20)
    assert prepare("run", data)[1]["tar"] == len(run.shards()) and splits_of(run) == before


def test_a_run_under_the_first_keys_keeps_its_shards_when_a_file_is_touched(tmp_path, prepare):
    data = write_photos(tmp_path / "data", 30)
    run, _ = prepare("run", data)
    # Without a dataset's key, the record takes whichever the first keys give.
    record = {k: x for k, x in run.read(run.record).items() if k != "cache_version"}
    run.shard_list.remove()
    run.record.write_json(record | {"dataset": "unknown"})
    with pytest.MonkeyPatch.context() as patch:
        keys = []
        patch.setattr(RunFolder, "refuse_other_data", lambda _, key: keys.append(key))
        prepare("run", data)
    run.record.write_json(record | {"dataset": keys[0]})
    assert [(x.split, x.samples) for x in run.shards()] == [
        *[("train", 8)] * 3, ("val", 3), ("test", 3)
    ]  # fmt: skip
    os.utime(data / "3.png", (1, 1))
    assert not prepare("run", data)[1]
    write_photos(data, 31)
    assert not prepare("run", data, status=1)[1] and "run.json" in prepare.messages
    assert not prepare("run", run.record)[1]


def test_shards_that_are_ingested_again_keep_their_features(tmp_path, prepare, cli):
    command = ["ingest", tmp_path / "data", "--out", tmp_path / "out", "--overwrite", *FLAGS]
    write_photos(tmp_path / "data", 40)
    assert cli(*command)[0] == 0 and prepare("first", tmp_path / "out")
    write_photos(tmp_path / "data", 40, captions={7: "a green boat"})
    assert cli(*command)[0] == 0
    _, written = prepare("corrected", tmp_path / "out")
    assert (written["captions"], written["features"]) == (1, 0)


def test_one_more_shard_is_parsed_by_the_chunker_that_is_there(tmp_path, prepare, monkeypatch):
    def teach(_, captions):  # stanza's part, which is not under test.
        return [Example(image, words, words, [(0, 3)]) for image, words in captions]

    load = distill.load_parser
    monkeypatch.setattr(distill, "parser_identity", lambda *_: "teacher")
    monkeypatch.setattr("raycap.stages.checks.parser_identity", lambda *_: "teacher")
    monkeypatch.setattr(distill, "load_parser", lambda x, *rest: x == "chunker" and load(x, *rest))
    monkeypatch.setattr(actors, "label_with_teacher", teach)
    command = [tmp_path / "data", "--set", "text.parser=stanza", "--set", "text.distill=1000"]

    def add_shards(*numbers):
        for n in numbers:
            write_photo_shard(tmp_path / f"data/{n}.tar", range(8 * n, 8 * n + 8))

    add_shards(1, 2)
    prepare("first", *command)
    add_shards(0)
    _, written = prepare("second", *command)
    assert (written["captions"], written["features"], written["chunkers"]) == (1, 1, 0)
    assert prune_cache(Location.of(tmp_path / "runs")) == []
    for kind in ("chunkers", "captions"):
        shutil.rmtree(tmp_path / "runs/cache" / kind)
    assert prepare("second", *command)[1]["captions"] == 3
    add_shards(3, 4)  # The data has more than doubled.
    assert prepare("third", *command)[1]["captions"] == 5


def test_a_draft_of_a_test_image_is_left_out_when_the_real_data_is_shards(tmp_path, prepare):
    for split, seeds in {"train": range(10), "val": [10, 11], "test": [12, 13]}.items():
        write_photo_shard(tmp_path / f"real/{split}/0.tar", seeds)
    drafts = write_photos(tmp_path / "new", 4, seed=13) / "captions.jsonl"
    run, _ = prepare("run", tmp_path / "real", "--set", f"data.drafts={drafts}")
    assert [run.load_index().size(split) for split in ("train", "val", "test")] == [13, 2, 2]


def test_datasets_keep_their_entries_and_their_images_in_any_order(tmp_path, prepare, cli):
    one, other = write_photos(tmp_path / "one", 20), write_photos(tmp_path / "other", 20, seed=50)
    shard = write_photo_shard(tmp_path / "shards/0.tar", range(100, 110))
    for data in (one, other, shard):
        prepare(f"only-{data.name}", data)
    both, written = prepare("all", one, other, shard)
    assert not written.keys() & {"tar", "captions", "features"} and len(splits_of(both)) == 50
    assert not prepare("all", shard, other, one, shard.parent)[1]
    prepare("all", one, other, status=1)
    images = {x.image for shard in both.shards() for x in read_shard(shard)}
    assert len(images) == 50
    status, printed, _ = cli("run", one, other, shard, "--dry-run", "--storage", tmp_path, *FLAGS)
    assert status == 0 and "images: 50" in printed


def test_a_corrected_row_of_a_dataset_costs_its_shard(tmp_path, without_ray, monkeypatch):
    """One batch in this process stands for Ray's tasks."""
    monkeypatch.setattr(ingest_dataset, "over_batches", lambda rows, check, _: [check(rows)])
    storage = Location.of(tmp_path)

    def prepared(name, fifth="a dog"):
        texts = [fifth if n == 5 else f"a red boat is on the water {n}" for n in range(30)]
        rows = {"key": [*map(str, range(30))], "image": [*map(photo, range(30))], "text": texts}
        before, run = stamps(tmp_path), RunFolder.named(storage, name)
        settings = settings_for(run, "default", TINY_RUN | {"data.shard_size": 8})
        run_stages(rows, settings, run, "prepare")
        return [file for file in stamps(tmp_path) if file not in before]

    assert prepared("first") and not prepared("first")
    before = stamps(tmp_path)
    with pytest.raises(RaycapError, match="other data"):
        prepared("first", "a cat")
    assert stamps(tmp_path) == before
    written = prepared("second", "a cat")
    assert sum(file.suffix == ".tar" for file in written) == 1
    assert not any("features" in file.parts for file in written)
