import pickle

import pyarrow as pa
import pytest

import raycap
from raycap.data.shards import Shard
from raycap.ray_dataset import _read_pieces
from raycap.storage import Location
from tests.datasets import plain_samples, write_table, write_tar


def test_an_image_that_a_task_cannot_open_fails_the_dataset(shared_ray, tmp_path):
    dataset = raycap.read(write_table(tmp_path, 5))
    (tmp_path / "images/3.png").unlink()
    with pytest.raises(raycap.RaycapError, match=r"3\.png"):
        dataset.take_all()


def test_a_corrupt_image_is_left_out_and_told_of(tmp_path, capsys):
    members = [*plain_samples("a"), ("b.jpg", b"\xff\xd8\xff cut"), ("b.txt", b"a cat")]
    shard = Shard(Location.of(write_tar(tmp_path / "0.tar", members)))
    [table] = _read_pieces(pa.table({"piece": [pickle.dumps(shard)]}), [])
    assert table["key"].to_pylist() == ["a.png"] and "b.jpg: " in capsys.readouterr().err
