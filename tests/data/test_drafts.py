"""A model's captions of more images join the training split, and no other."""

import json

import numpy as np
import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.shards import read_shard
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.stages.dry_run import describe_run
from raycap.stages.prepare.ingest import ensure_shards
from raycap.storage import Location
from tests.datasets import TINY_RUN, noise_bytes, plain_samples, write_files, write_table, write_tar


@pytest.fixture
def ingest(tmp_path):
    """With a table of drafts for new/0.png to new/9.png, the shards and the drafts in them."""
    write_table(tmp_path / "real", 20, author=lambda number: number % 7)
    write_files(tmp_path, {f"new/{n}.png": noise_bytes(n) for n in range(10)})

    def call(table, name="drafts.csv", real="real", **settings):
        (tmp_path / name).write_text(table)
        config = DataConfig(drafts=table and str(tmp_path / name), **settings)
        source = open_source(str(tmp_path / real), config)
        shards = ensure_shards(source, Location.of(tmp_path / "cache"), config).shards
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
    assert "a model's captions" in " ".join(open_source(folder, DataConfig()).warnings)
    assert list(open_source(folder, DataConfig(drafts=f"{folder}/drafts.jsonl")).records) == [
        "1.png"
    ]
    write_files(tmp_path, {"captions.jsonl": json.dumps({"image": "1.png", "caption": "Real"})})
    found = open_source(folder, DataConfig())
    assert list(found.records) == ["1.png"] and "drafts.jsonl" in " ".join(found.warnings)
