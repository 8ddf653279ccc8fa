import json
import os

import pytest
import webdataset

from raycap.config import DataConfig
from raycap.data.shardset import find_shards
from raycap.data.sources import open_source
from raycap.errors import RaycapError
from raycap.stages import ingest as stage
from raycap.storage import Location
from tests.datasets import write_table


@pytest.fixture
def data(tmp_path):
    return write_table(tmp_path / "data", 30, theme=lambda i: i % 3)


def ingest(data, out, overwrite=False, **config):
    return stage.ingest(str(data), Location.of(out), DataConfig(shard_size=8, **config), overwrite)


def test_the_webdataset_library_reads_back_every_image_and_caption(data, tmp_path):
    urls = [str(shard.location) for shard in ingest(data, tmp_path / "out").shards]
    samples = list(webdataset.WebDataset(urls, shardshuffle=False))
    assert len(samples) == 30
    for sample in samples:
        meta = json.loads(sample["json"])
        number = int(meta["file_name"][7:-4])
        assert sample["png"] == (data / meta["file_name"]).read_bytes()
        assert meta["captions"] == [f"A dog number {number}.", "a red boat"]
        assert (sample["txt"].decode(), meta["theme"]) == (meta["captions"][0], number % 3)
        assert f"/{meta['split']}/" in sample["__url__"]


def test_inspect_sees_the_same_before_and_after(data, tmp_path, cli):
    (data / "images/3.png").write_text("junk")
    (data / "images/4.png").unlink()
    assert cli("ingest", data, "--out", tmp_path / "out")[0] == 0
    before, after = (json.loads(cli("inspect", d, "--json")[1]) for d in (data, tmp_path / "out"))
    assert before | {"format": ""} == after | {"format": ""}
    assert (after["images"], after["captions"]) == (28, 56)
    assert after["splits"] == {"train": 22, "val": 3, "test": 3}
    assert sorted(problem["where"][-8:] for problem in after["problems"]) == [
        ".jsonl:4",
        ".jsonl:5",
    ]
    listed = [sorted(cli("inspect", d, "--list")[1].splitlines()) for d in (data, tmp_path / "out")]
    assert listed[0] == listed[1] and list(json.loads(listed[0][0])) == ["key", "split", "captions"]


def test_touched_files_give_the_same_shards(data, tmp_path):
    first = ingest(data, tmp_path / "a")
    os.utime(data / "images/0.png", (1, 1))
    second = ingest(data, tmp_path / "b")
    assert [s.identity() for s in first.shards] == [s.identity() for s in second.shards]


@pytest.mark.parametrize("harm", ["cut", "flip", "delete"])
def test_inspect_names_a_damaged_shard_and_fails(data, tmp_path, cli, harm):
    ingest(data, tmp_path / "out")
    tar = tmp_path / "out/val/000000.tar"
    content = tar.read_bytes()
    tar.write_bytes(content[:-512] if harm == "cut" else content.replace(b"red boat", b"red goat"))
    if harm == "delete":
        tar.unlink()
    status, printed, messages = cli("inspect", tmp_path / "out", "--json")
    assert status == 1 and f"{tar}: damaged shard" in messages
    assert [problem["where"] for problem in json.loads(printed)["problems"]] == [str(tar)]


def test_it_keeps_off_other_files_and_other_shards(data, tmp_path):
    with pytest.raises(RaycapError, match="is not empty"):
        ingest(data, data / "images", overwrite=True)
    assert ingest(data, tmp_path / "out") == ingest(data, tmp_path / "out")
    with pytest.raises(RaycapError, match="--overwrite"):
        ingest(data, tmp_path / "out", val=20)
    written = ingest(data, tmp_path / "out", overwrite=True, val=20)
    assert {str(tar) for tar in tmp_path.rglob("*.tar")} == {s.location.uri for s in written.shards}


def test_an_interrupted_ingest_is_no_dataset_and_can_be_repeated(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage, "write_manifest", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ingest(data, tmp_path / "out")
    with pytest.raises(RaycapError, match="did not finish"):
        find_shards(str(tmp_path / "out"))
    assert ingest(data, tmp_path / "out") == find_shards(str(tmp_path / "out"))


def test_cached_shards_are_rewritten_when_lost_and_when_a_bad_row_is_added(data, tmp_path):
    def cached():
        source = open_source(str(data), DataConfig())
        return stage.shards_for(source, Location.of(tmp_path / "cache"), DataConfig())

    first = cached()
    first.shards[0].location.remove()
    assert cached() == first and first.shards[0].location.exists()
    with (data / "captions.jsonl").open("a") as file:
        file.write("{broken")
    assert [problem.where[-3:] for problem in cached().problems] == [":31"]
