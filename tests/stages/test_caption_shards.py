import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raycap import Captioner
from raycap.batch_captioner import ShardCaptioner
from raycap.config import DecodeConfig
from raycap.data.shards import Shard
from raycap.errors import RaycapError
from raycap.runtime import Pool
from raycap.storage import Location
from tests.datasets import image_bytes, noise_bytes, write_tar
from tests.served import tiny_model

POOL = Pool(1, 1, 0, 1)


def test_a_resumed_folder_gives_its_earlier_files_the_newer_columns(tmp_path):
    row = {"shard": "a.tar", "key": "1", "image": "1.png", "caption": "a dog", "error": None}
    row |= {"skeleton": ["dog"], "attributes": [["a"]]}
    pq.write_table(pa.Table.from_pylist([row]), file := tmp_path / "a.parquet")
    model = str(tiny_model("sentence", tmp_path / "model"))
    part = Shard(Location.of(tmp_path / "a.tar")), Location.of(file)
    assert ShardCaptioner(model, DecodeConfig(), POOL)(part) == {"captioned": 1, "failed": 0}
    added = dict.fromkeys(("confidence", "calibrated", "keywords", "stamp"))
    assert pq.read_table(file).to_pylist() == [row | added]


def test_settings_that_fingerprints_leave_out_reach_the_actors(shared_ray, cli, tmp_path):
    model = tiny_model("sentence", tmp_path / "model")
    shard = write_tar(tmp_path / "a.tar", [("1.png", image_bytes())])
    flags = ["--skeleton-gamma", 4, "--no-repeat", 0, "--repeat-penalty", 0, "--workers", 1]
    assert cli("caption-shards", model, shard, "--out", tmp_path / "out", *flags)[0] == 0
    [repeating], [varied] = (
        Captioner.load(model).caption(
            image_bytes(), skeleton_gamma=4, no_repeat=n, repeat_penalty=n
        )
        for n in (0, 3)
    )
    [row] = pq.read_table(tmp_path / "out").to_pylist()
    assert row["caption"] == repeating.caption != varied.caption


def test_rows_keep_their_order_and_causes_and_a_full_device_commits_nothing(tmp_path, monkeypatch):
    model = str(tiny_model("sentence", tmp_path / "model"))
    images = {f"{n}.png": noise_bytes(n) for n in range(40)}
    members = [("alone.txt", b"a dog"), ("junk.png", b"junk"), *images.items()]
    shard = Shard(Location.of(write_tar(tmp_path / "a.tar", members)))
    captioner = ShardCaptioner(model, DecodeConfig(), POOL)
    assert captioner((shard, Location.of(tmp_path / "a.parquet"))) == {"captioned": 40, "failed": 2}
    alone, junk, *rows = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert "has no image" in alone["error"] and "image" in junk["error"] and not junk["caption"]
    expected = Captioner.load(model).caption(iter(images.values()), **DecodeConfig().model_dump())
    assert [(row["image"], row["confidence"]) for row in rows] == [
        (name, pytest.approx(x.confidence, abs=1e-3))
        for name, x in zip(images, expected, strict=True)
    ]

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(captioner._engine.model, "generate", full)
    with pytest.raises(RaycapError, match="even one image"):
        captioner((shard, Location.of(tmp_path / "b.parquet")))
    assert not (tmp_path / "b.parquet").exists()
