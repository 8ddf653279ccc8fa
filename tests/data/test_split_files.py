import json

import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.samples import Sample
from raycap.data.shards import read_shard
from raycap.errors import RaycapError
from tests.datasets import plain_samples, write_files, write_tar


def opened(folder, files, pattern="", **settings):
    for n in range(4):
        write_tar(folder / f"parts/p{n}.tar", plain_samples([f"{n}a", f"{n}b"]))
    return open_source(f"{write_files(folder, files)}{pattern}", DataConfig(**settings))


YAML = (
    "split_parts:\n  train: ['parts/p{0..1}.tar']\n  val: [parts/p2.tar]\n  test: [parts/p3.tar]\n"
)
NAMES = {"train": ["p0.tar", "p1.tar"], "validation": ["p2.tar"], "test": ["p3.tar"]}
CARD = """---
configs:
- data_files:
  - {split: train, path: "parts/p[01]*"}
  - {split: dev, path: parts/p2.tar}
  - {split: test, path: parts/p3.tar}
---
# A card"""


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({".nv-meta/split.yaml": YAML}, ""),
        ({".nv-meta/split.yaml": YAML}, "/parts/*.tar"),
        ({"parts/_info.json": json.dumps({k: {"filenames": x} for k, x in NAMES.items()})}, ""),
        ({"splits.json": json.dumps({x: k for k, xs in NAMES.items() for x in xs})}, ""),
        ({"README.md": CARD}, ""),
        ({f"{k}.txt": "\r\n".join(f"D:\\parts\\{x}" for x in xs) for k, xs in NAMES.items()}, ""),
        ({"shards.csv": "\n".join(f"{x};{k}" for k, xs in NAMES.items() for x in xs)}, ""),
    ],
)
def test_a_file_beside_the_shards_states_their_splits(tmp_path, files, pattern):
    found = opened(tmp_path, files, pattern)
    assert [shard.split for shard in found.shards] == ["train", "train", "val", "test"]
    assert {x.split for x in opened(tmp_path, files, pattern, split_files=False).shards} == {None}


def test_excluded_shards_and_samples_are_left_out(tmp_path):
    found = opened(tmp_path, {"split.yaml": f"{YAML}exclude: [parts/p0.tar, parts/p1.tar/1a]"})
    keys = [x.key for x in read_shard(found.shards[0]) if isinstance(x, Sample)]
    assert (len(found.shards), keys) == (3, ["1b"]) and "p0.tar, are left out" in found.warnings[0]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"split.yaml": "train: [p0.tar]\ntest: [p0.tar]"}, "is listed for"),
        ({"split.yaml": "train: [p0.tar\ntest: {"}, "names none of the shards"),
        ({"train.txt": "0a\n0b", "test.txt": "3a"}, "names none of the shards"),
    ],
)
def test_splits_that_cannot_be_followed_stop(tmp_path, files, cause):
    with pytest.raises(RaycapError, match=rf"{cause}.*data\.split_files=false"):
        opened(tmp_path, files)


def test_shards_of_an_unknown_split_are_not_trained_on(tmp_path):
    found = opened(tmp_path, {"split.yaml": "train: [p0.tar, p1.tar]\nblind: [p2.tar, p3.tar]"})
    assert [shard.location.name for shard in found.shards] == ["p0.tar", "p1.tar"]


def test_other_files_state_nothing(tmp_path):
    card = "---\nconfigs: [{split: train, path: parts/*.tar}]\n---"
    files = {"README.md": card, "config.yaml": "a: &a [*a]", "dataset_info.json": "{"}
    assert [shard.split for shard in opened(tmp_path, files).shards] == [None] * 4
