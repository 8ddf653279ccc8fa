"""A model's captions of more images join the training split, and no other."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raycap.cli.caption_shards import _file_for
from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.shards import find_shards, read_shard
from raycap.data.shards.captioned import least_confidence, open_captioned
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.stages.dry_run import describe_run
from raycap.stages.pipeline import run_stages
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import gather_shards, open_sources
from raycap.stages.settings import settings_for
from raycap.storage import Location
from tests.datasets import TINY_RUN, noise_bytes, plain_samples, write_files, write_table, write_tar
from tests.stages.test_shared_cache import InProcess
from tests.test_stored_86151c2 import STORED


def gathered(real, cache, config):
    sources, store = open_sources(str(real), config), ShardStore(Location.of(cache))
    return gather_shards(sources, store, store.cache / "spool", config, InProcess())


@pytest.fixture
def ingest(tmp_path):
    """With a table of drafts for new/0.png to new/9.png, the shards and the drafts in them."""
    write_table(tmp_path / "real", 20, author=lambda number: number % 7)
    write_files(tmp_path, {f"new/{n}.png": noise_bytes(n) for n in range(10)})

    def call(table, name="drafts.csv", real="real", **settings):
        (tmp_path / name).write_text(table)
        config = DataConfig(drafts=table and str(tmp_path / name), **settings)
        shards = gathered(tmp_path / real, tmp_path / "cache", config).shards
        entries = [x.entry for one in shards if one.split == "draft" for x in read_shard(one)]
        return shards, {entry.file_name: entry.captions for entry in entries}

    return call


def table(confidence=lambda n: n / 10, separator=",", heading="confidence"):
    rows = [(f"new/{n}.png", f"Draft {n}", str(confidence(n))) for n in range(10)]
    return "\n".join(map(separator.join, [("image", "caption", heading), *rows]))


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(lambda n: f"0,{n}", ";", "Confidence"),
        table(lambda n: f"{10 * n}%"),
    ],
)
def test_the_least_confident_are_dropped(ingest, text, capsys):
    assert ingest(text)[1] == {f"new/{n}.png": [f"Draft {n}"] for n in range(2, 10)}
    assert "10 drafts read = 8 for training + 2 least confident" in capsys.readouterr().err


def test_a_draft_without_a_confidence_is_kept(ingest):
    _, drafts = ingest(table(lambda n: n / 10 if n else ""), drafts_keep=0.1)
    assert sorted(drafts) == ["new/0.png", "new/9.png"]
    with pytest.raises(RaycapError, match=r"drafts\.csv.*'high', is no number"):
        ingest(table(lambda _: "high"))


@pytest.mark.parametrize("settings", [{}, {"val": 9, "test": 9}, {"group": "author"}])
def test_the_real_captions_keep_their_shards_and_splits(ingest, settings):
    alone, _ = ingest("", **settings)
    together, drafts = ingest(table(), **settings)
    assert together[: len(alone)] == alone and len(drafts) == 8


def test_no_draft_is_carved_into_validation_or_test(ingest, tmp_path):
    write_tar(tmp_path / "shards/0.tar", plain_samples("abc"))
    shards, _ = ingest(table(), real="shards")
    rule = make_rule(np.array([0, 2**62, 2**62 + 1, 2**62 + 2]), set(), DataConfig(test=2))
    entries = [sample.entry for sample in read_shard(shards[-1])]
    assert {rule.split_of(x.split, x.split_hash(None)) for x in entries} == {"train"}
    assert "train" not in {rule.split_of("train", x.split_hash(None)) for x in entries}


def test_an_image_with_real_captions_gets_no_draft(ingest, tmp_path):
    (tmp_path / "new/9.png").write_bytes((tmp_path / "real/images/3.png").read_bytes())
    _, drafts = ingest(table() + "\nreal/images/4.png,Another,1", drafts_keep=1)
    assert sorted(drafts) == [f"new/{n}.png" for n in range(9)]
    with pytest.raises(RaycapError, match="every draft is of an image that has real captions"):
        ingest("image,caption\nreal/images/4.png,Another")


def test_the_n_best_serve_unless_the_best_was_corrected(ingest):
    n_best = [{"caption": "A dog", "score": -1}, {"caption": "A puppy", "score": -2}]
    rows = [
        {"image": f"new/{n}.png", "caption": text, "confidence": 0.5, "n_best": n_best}
        for n, text in enumerate(["A dog", "A cat"])
    ]
    _, drafts = ingest("\n".join(map(json.dumps, rows)), "drafts.jsonl")
    assert drafts == {"new/0.png": ["A dog", "A puppy"], "new/1.png": ["A cat"]}


def test_a_dry_run_counts_the_drafts(ingest, tmp_path):
    ingest(table())
    settings = TINY_RUN | {"data.drafts": str(tmp_path / "drafts.csv")}
    run = RunFolder.named(Location.of(tmp_path / "runs"), "student")
    plan = describe_run(str(tmp_path / "real"), load_config("default", settings), run, False)
    assert plan["plan"]["images"] == 28 and "8 for training" in plan["data"]


def test_drafts_far_from_their_images_name_the_setting(ingest, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(RaycapError, match=r"data\.drafts: .* with data\.drafts_images"):
        ingest(table(), "out/drafts.csv")
    assert len(ingest(table(), "out/drafts.csv", drafts_images=str(tmp_path / "new"))[1]) == 8


def test_a_models_table_never_stands_in_for_real_captions_unseen(tmp_path):
    row = {"image": "2.png", "caption": "A draft", "confidence": 0.5, "calibrated": True}
    files = {"1.png": None, "1.txt": "Real", "2.png": None, "drafts.jsonl": json.dumps(row)}
    folder = str(write_files(tmp_path, files))
    assert "a table for review" in " ".join(open_source(folder, DataConfig()).warnings)
    assert list(open_source(folder, DataConfig(drafts=f"{folder}/drafts.jsonl")).records) == [
        "1.png"
    ]
    write_files(tmp_path, {"captions.jsonl": json.dumps({"image": "1.png", "caption": "Real"})})
    found = open_source(folder, DataConfig())
    assert list(found.records) == ["1.png"] and "drafts.jsonl" in " ".join(found.warnings)


# What caption-shards wrote


@pytest.fixture
def captioned(tmp_path):
    """Three shards without captions, and drafts whose confidence is their number in hundredths."""

    def call(kind="parquet", numbers=(0, 1, 2)):
        for number in numbers:
            keys = range(10 * number, 10 * number + 10)
            write_tar(tmp_path / f"new/{number}.tar", [(f"{n}.png", noise_bytes(n)) for n in keys])
        out = Location.of(tmp_path / "drafts")
        (out / "_captions.json").write_json({"format_version": 1, "counts": {}})
        for shard in find_shards(str(tmp_path / "new")).shards:
            rows = [
                {"shard": shard.location.uri, "key": x.key, "caption": f"Draft {x.key}"}
                | {"confidence": int(x.key) / 100}
                for x in read_shard(shard, need_captions=False)
            ]
            file = Path(_file_for(out, kind, shard).path)
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), file)
            else:
                file.write_text("\n".join(map(json.dumps, rows)))

    write_table(tmp_path / "real", 20)
    return call


def drafts_of(tmp_path, **settings):
    config = DataConfig(drafts=str(tmp_path / "drafts"), **settings)
    found = gathered(tmp_path / "real", tmp_path / "cache", config)
    return [shard for shard in found.shards if shard.split == "draft"]


def kept_in(shards):
    samples = (sample for shard in shards for sample in read_shard(shard))
    return {int(x.key): (x.entry.captions, x.image) for x in samples if x.entry.split == "draft"}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_captioned_shards_are_read_in_place_without_the_least_confident(tmp_path, captioned, kind):
    captioned(kind)
    shards = drafts_of(tmp_path)
    assert [shard.location.uri for shard in shards] == sorted(map(str, tmp_path.glob("new/*")))
    assert kept_in(shards) == {n: ([f"Draft {n}"], noise_bytes(n)) for n in range(6, 30)}
    fewer = drafts_of(tmp_path, drafts_keep=0.5)
    assert list(kept_in(fewer)) == list(range(15, 30))
    assert [x.images_identity() for x in fewer] == [x.images_identity() for x in shards]
    same = [x.identity() == y.identity() for x, y in zip(fewer, shards, strict=True)]
    assert same == [False, False, True]


def test_a_file_of_drafts_may_be_corrected_in_an_editor(tmp_path, captioned):
    captioned("jsonl")
    [file] = tmp_path.glob("drafts/0-*")
    first, _, *others = file.read_text().splitlines()
    first = first.replace("Draft 0", "Un café").replace("0.0", "null")
    file.write_bytes("\r\n".join([first, *others, "", ""]).encode("utf-8-sig"))
    kept = kept_in(drafts_of(tmp_path))
    assert kept[0][0] == ["Un café"] and sorted(kept) == [0, *range(7, 30)]


def test_drafts_never_go_to_the_images_of_another_shard(tmp_path, captioned):
    captioned()
    write_tar(tmp_path / "new/1.tar", [(f"{n}.png", noise_bytes(n + 50)) for n in range(10, 20)])
    with pytest.raises(RaycapError, match=r"1\.tar: has changed"):
        drafts_of(tmp_path)


def test_shards_that_have_moved_are_found_in_drafts_images(tmp_path, captioned):
    captioned()
    moved = str((tmp_path / "new").rename(tmp_path / "moved"))
    with pytest.raises(RaycapError, match=r"data\.drafts_images"):
        drafts_of(tmp_path)
    assert len(kept_in(drafts_of(tmp_path, drafts_images=moved))) == 24
    write_tar(tmp_path / "moved/1.tar", [("other.png", noise_bytes(1))])
    with pytest.raises(RaycapError, match="is another shard"):
        kept_in(drafts_of(tmp_path, drafts_images=moved))


def test_the_folder_of_a_stored_release_is_read():
    config = DataConfig(drafts=str(STORED / "captioned"), drafts_images=str(STORED / "shards"))
    found, summary = open_captioned(config)
    entries = [sample.entry for shard in found.shards for sample in read_shard(shard)]
    assert summary.startswith("48 drafts read = 39 for training") and len(entries) == 48
    assert all(len(entry.captions) == 1 and not entry.paragraphs for entry in entries)


def test_the_threshold_keeps_the_share_and_seldom_moves_as_drafts_are_added():
    confidences = np.random.default_rng(0).beta(5, 3, 120_000)
    sizes = range(100_000, 120_000, 1000)
    thresholds = [least_confidence(confidences[:size], 0.8) for size in sizes]
    assert abs((confidences[: sizes[-1]] >= thresholds[-1]).mean() - 0.8) <= 0.005
    assert len(set(thresholds)) <= 3


def test_a_run_trains_on_the_confident_drafts_and_stores_no_image(tmp_path, captioned, monkeypatch):
    for name in ("start", "require_shared", "map", "tasks", "actors"):
        monkeypatch.setattr(Cluster, name, getattr(InProcess, name))
    captioned()
    run = RunFolder(Location.of(tmp_path / "runs/run"))
    settings = settings_for(run, "default", TINY_RUN | {"data.drafts": str(tmp_path / "drafts")})
    run_stages(str(STORED / "shards"), settings, run, "prepare")
    assert [run.load_index().size(split) for split in ("train", "val", "test")] == [48, 21, 3]
    assert not list(tmp_path.glob("runs/**/*.tar")) and len(run.intact_shards()) == 6
