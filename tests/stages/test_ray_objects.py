"""Datasets go in, and Checkpoints and ResultGrids come out."""

import json
import re
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import ray.train
import yaml
from pyarrow import fs

import raycap
from raycap.config import DataConfig
from raycap.data.shards import read_shard
from raycap.errors import RaycapError
from raycap.runs import RunFolder
from raycap.stages.prepare.ingest import ingest
from raycap.stages.prepare.ingest_dataset import ingest_dataset
from raycap.stages.prepare.shard_store import ShardStore
from raycap.storage import Location
from tests.datasets import TINY_RUN, image_bytes, noise_bytes, write_table

ROWS = [{"key": f"{n}.png", "image": noise_bytes(n), "captions": [f"dog {n}"]} for n in range(20)]


def dataset(rows, blocks=1):
    return ray.data.from_blocks([pa.Table.from_pylist(rows[n::blocks]) for n in range(blocks)])


def by_key(rows):
    return {x["key"]: (x["image"], list(x["captions"]), x["split"]) for x in rows}


def stored(found):
    samples = (sample for shard in found.shards for sample in read_shard(shard))
    return {x.entry.file_name: (x.image, x.entry.captions, x.entry.split) for x in samples}


@pytest.fixture
def ingested(cluster, tmp_path):
    run = RunFolder(Location.of(tmp_path / "runs/run"))
    store, config = ShardStore(run.cache), DataConfig(shard_size=6)
    return lambda rows: ingest_dataset(rows, store, run.spool, config, cluster)


def test_the_program_in_the_docs_runs_and_then_resumes(shared_ray, scenes, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(program.splitlines()) <= 20
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY_RUN, sort_keys=False))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["program.py", str(scenes), "tiny.yaml"])
    made = runpy.run_path("program.py", run_name="__main__")
    result, rows = made["result"], made["test"].take_all()
    expected = raycap.Captioner.load(result.model).caption(row["image"] for row in rows)
    written = {x["key"]: x["caption"] for x in pq.read_table("runs/detailed/captions").to_pylist()}
    assert written == {row["key"]: x.caption for row, x in zip(rows, expected, strict=True)}
    assert pq.read_table("runs/detailed/captions")["captions"].type == pa.list_(pa.string())
    winner = json.loads(Path(result.path, "search/results.json").read_text())["best"]
    assert result.search.get_best_result().metrics["score"] == winner["score"]
    assert "data:image" in Path(result.path, "report.html").read_text()

    again = {"recipe": "tiny.yaml", "name": "detailed", "settings": made["rate"]}
    kept = [dict(row, captions=list(row["captions"])) for row in made["detailed"].take_all()]
    assert raycap.run(dataset(kept[::-1], 3), **again).scores == result.scores
    with pytest.raises(RaycapError, match="holds a run on other data"):
        raycap.run(dataset(kept[1:]), **again)
    assert not Path(result.path, "spool").exists()


def test_a_table_and_its_shards_read_as_they_are_ingested(shared_ray, tmp_path):
    table = write_table(tmp_path / "table", 12, theme=lambda n: f"theme {n % 2}")
    expected = stored(ingest(str(table), Location.of(tmp_path / "shards"), DataConfig()))
    rows = raycap.read(table).take_all()
    assert list(rows[0]) == ["key", "image", "captions", "split"] and by_key(rows) == expected
    rows = raycap.read(tmp_path / "shards", columns=["theme", "tags"]).take_all()
    assert by_key(rows) == expected and {row["theme"] for row in rows} == {"theme 0", "theme 1"}


def test_a_misspelt_column_gets_a_warning_that_lists_the_fields(shared_ray, tmp_path, capsys):
    table = write_table(tmp_path / "table", 12, theme=lambda n: f"theme {n % 2}")
    ingest(str(table), Location.of(tmp_path / "shards"), DataConfig())
    for place in (table, tmp_path / "shards"):
        capsys.readouterr()
        raycap.read(place, columns=["theme", "tags", "thema"])
        [warning] = [line for line in capsys.readouterr().err.splitlines() if "columns:" in line]
        assert "the field 'thema'" in warning and "theme" in warning


def test_the_folder_that_write_parquet_makes_is_one_dataset(shared_ray, tmp_path):
    dataset(ROWS, 3).write_parquet(str(tmp_path / "table"))
    assert len(list((tmp_path / "table").iterdir())) > 1
    rows = raycap.read(tmp_path / "table").take_all()
    found = sorted((row["image"], list(row["captions"])) for row in rows)
    assert found == sorted((row["image"], row["captions"]) for row in ROWS)


def test_images_in_a_zip_or_a_parquet_file_are_read(shared_ray, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (zipped := tmp_path / "zipped").mkdir()
    with zipfile.ZipFile(zipped / "images.zip", "w") as archive:
        for row in ROWS:
            archive.writestr(row["key"], row["image"])
    lines = (f"{row['key']},{row['captions'][0]}" for row in ROWS)
    (zipped / "captions.csv").write_text("\n".join(["image,caption", *lines]))
    for place in (tmp_path / "a.parquet", zipped):
        found = {row["image"]: list(row["captions"]) for row in raycap.read(place).take_all()}
        assert found == {row["image"]: row["captions"] for row in ROWS}


def test_shards_depend_on_the_rows_and_not_on_their_order(ingested, tmp_path):
    first = ingested(dataset(ROWS))
    assert len(first.shards) > 3 and max(shard.samples for shard in first.shards) <= 6
    assert {k: x[:2] for k, x in stored(first).items()} == {
        row["key"]: (row["image"], row["captions"]) for row in ROWS
    }
    shutil.rmtree(tmp_path / "runs/cache")
    assert ingested(dataset(ROWS[::-1], 3)).shards == first.shards
    edited = ingested(dataset([ROWS[0] | {"captions": ["cat"]}, *ROWS[1:]]))
    assert len(set(edited.shards) - set(first.shards)) == 1
    assert [x.images_key for x in edited.shards] == [x.images_key for x in first.shards]


def test_rows_of_one_image_are_joined_and_bad_rows_are_counted(ingested):
    rows = [
        {"path": row["key"], "bytes": row["image"], "Caption": text, "split": "Validation"}
        for row in ROWS[:6]
        for text in ("a dog", "a cat")
    ]
    rows += [rows[0] | {"path": "cut", "bytes": b"PNG"}, rows[0] | {"Caption": None}]
    found = ingested(dataset(rows, 2))
    assert {(*sorted(x[1]), x[2]) for x in stored(found).values()} == {("a cat", "a dog", "val")}
    assert [problem.where for problem in found.problems] == ["0.png", "cut"]
    assert str(found.read_stats) == "14 rows read = 12 used + 2 rejected"


def test_nulls_and_copies_without_a_key_are_ordinary_rows(ingested):
    rows = [
        {
            "image": {"bytes": noise_bytes(n % 6), "path": None},
            "text": "a dog",
            "image_id": n or None,
        }
        | {"split": "test" if n == 6 else None}
        for n in range(7)
    ]
    first = ingested(dataset(rows))
    assert len(stored(first)) == 7
    frame = pd.DataFrame(rows).convert_dtypes()
    for same in (dataset(rows, 2), ray.data.from_blocks([frame])):
        assert ingested(same).shards == first.shards


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"photo": b"", "captions": "a"}], "no column 'image', only photo, captions"),
        ([ROWS[0], ROWS[1] | {"key": "0.png"}], "the key '0.png' have different images"),
        ([ROWS[0] | {"image": b"text"}], r"no usable row\. 0\.png: "),
    ],
)
def test_a_dataset_that_cannot_be_used_says_why(ingested, rows, message):
    with pytest.raises(RaycapError, match=message):
        ingested(dataset(rows))


def test_training_and_tuning_show_as_rays_results(finished):
    state = json.loads(Path(finished.path, "checkpoints/joint/state.json").read_text())
    reported = ray.train.Result.from_path(finished.path)
    history = [row["CIDEr"] for row in state["position"]["history"]]
    assert list(reported.metrics_dataframe["CIDEr"]) == history
    tuned = json.loads(Path(finished.path, "tune/results.json").read_text())["best"]
    best = finished.tune.get_best_result().metrics
    assert best["best_CIDEr_Pairs"] == tuned["CIDEr+Pairs"] and finished.search is None

    settings = {name: x for name, x in tuned.items() if name.endswith(("beam", "gamma"))}
    foreign = ray.train.Checkpoint(
        "model", fs.SubTreeFileSystem(finished.path, fs.LocalFileSystem())
    )
    expected = raycap.Captioner.load(finished.model).n_best(image_bytes(), 2)
    for checkpoint in (finished.checkpoint, reported.checkpoint, foreign):
        assert raycap.Captioner.load(checkpoint).n_best(image_bytes(), 2, **settings) == expected


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (pa.table, lambda batch: batch["caption"].to_pylist()),
        (pd.DataFrame, lambda batch: [x if isinstance(x, str) else None for x in batch["caption"]]),
        (lambda x: {"image": np.array(x["image"], object)}, lambda batch: list(batch["caption"])),
    ],
)
def test_a_batch_of_any_format_is_captioned_around_a_bad_image(finished, wrap, unwrap, capsys):
    images, dial = [noise_bytes(0), b"text", None, image_bytes()], {"skeleton_gamma": 2.0}
    first, last = raycap.Captioner.load(finished.model).caption(images[::3], **dial)
    batch = raycap.BatchCaptioner(finished.model, **dial)(wrap({"image": images}))
    assert unwrap(batch) == [first.caption, None, None, last.caption] and len(batch["image"]) == 4
    assert "2 of 4 images have no caption" in capsys.readouterr().err


def test_a_batch_captioner_refuses_a_wrong_setting_or_column_at_once(finished):
    with pytest.raises(RaycapError, match="skeleton_gama"):
        raycap.BatchCaptioner(finished.model, skeleton_gama=1)
    with pytest.raises(RaycapError, match="have no 'image', only bytes"):
        raycap.BatchCaptioner(finished.model)({"bytes": [b""]})
