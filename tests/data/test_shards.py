import gzip
import json

import pytest

from raycap.data.samples import Problem, Sample
from raycap.data.shards import Shard, read_shard
from raycap.data.shardset import find_shards
from raycap.data.tars import DamagedShard
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.datasets import image_bytes, plain_samples, write_tar


def read(path, **known):
    return list(read_shard(Shard(Location.of(path), **known)))


@pytest.fixture
def tar(tmp_path):
    return write_tar(tmp_path / "good.tar", plain_samples("abc"))


CONTENT_BYTES = 3 * 2 * 1024  # Three samples of two members, each a header and one block.


def test_a_cut_tar_is_never_a_shorter_good_one(tar):
    whole = tar.read_bytes()
    for length in [*range(0, CONTENT_BYTES + 512, 64), 1, 1023, CONTENT_BYTES + 511]:
        tar.write_bytes(whole[:length])
        with pytest.raises(DamagedShard, match=r"good\.tar: damaged"):
            read(tar)


@pytest.mark.parametrize("junk", [b"x" * 512, b"\0" * 512, b"\0" * 2048])
@pytest.mark.parametrize("header", [0, 2, 3])
def test_a_spoilt_header_is_an_error(tar, header, junk):
    content = bytearray(tar.read_bytes())
    content[1024 * header : 1024 * header + len(junk)] = junk
    tar.write_bytes(content)
    with pytest.raises(DamagedShard):
        read(tar)


def test_gzip_is_recognised_by_content_and_checked_to_its_end(tar):
    packed = gzip.compress(tar.read_bytes())
    tar.write_bytes(packed)
    assert [sample.key for sample in read(tar)] == ["a", "b", "c"]
    tar.write_bytes(packed[:-5])
    with pytest.raises(DamagedShard):
        read(tar)


def test_the_manifests_count_and_checksum_are_checked(tar):
    with pytest.raises(DamagedShard, match="holds 3 samples and the manifest says 4"):
        read(tar, samples=4)
    with pytest.raises(DamagedShard, match="checksum"):
        read(tar, sha256="0" * 64)


def test_other_tools_shards_are_read_sample_by_sample(tmp_path):
    meta = json.dumps({"caption": "from json", "split": "validation", "url": "u"}).encode()
    members = [
        ("README.md", b"hello"),
        *plain_samples(["d/img.v1", "d/img.v2"]),
        ("d/._img.v2.png", b"litter"),
        ("b.JPG", image_bytes(kind="JPEG")),
        ("b.json", meta),
        ("no-caption.png", image_bytes()),
        ("no-image.txt", b"words"),
        ("bad.png", image_bytes()),
        ("bad.json", b"{"),
    ]
    items = read(write_tar(tmp_path / "s.tar", members))
    samples = [item for item in items if isinstance(item, Sample)]
    assert [(s.key, s.entry.captions, s.entry.split) for s in samples] == [
        ("d/img.v1", ["a picture of d/img.v1"], None),
        ("d/img.v2", ["a picture of d/img.v2"], None),
        ("b", ["from json"], "val"),
    ]
    assert samples[2].entry.fields == {"url": "u"}
    places = [item.where.split(": ")[1] for item in items if isinstance(item, Problem)]
    assert places == ["no-caption", "no-image", "bad"]


def test_shards_are_found_by_folder_glob_and_braces(tmp_path):
    for name in ["train/00.tar", "train/01.tar", "validation/00.tar"]:
        write_tar(tmp_path / name, plain_samples("a"))

    def splits(pattern):
        return [shard.split for shard in find_shards(f"{tmp_path}/{pattern}").shards]

    assert splits("") == splits("*/*.tar") == splits("**/*.tar") == ["train", "train", "val"]
    assert splits("train/{00..01}.tar") == splits("train/*") == ["train", "train"]
    with pytest.raises(RaycapError, match=r"train/02\.tar: no file"):
        splits("train/{00..02}.tar")
    with pytest.raises(RaycapError, match="no such file or folder"):
        splits("nothing")


@pytest.mark.parametrize(
    ("names", "pattern", "expected"),
    [
        (["test/p/0.tar", "train/p/0.tar"], "**/*.tar", ["test", "train"]),
        (["cc-train-0.tar", "cc-validation-0.tar"], "", ["train", "val"]),
        (["test.tar"], "", [None]),
    ],
)
def test_splits_by_deeper_folders_and_by_names(tmp_path, names, pattern, expected):
    for name in names:
        write_tar(tmp_path / name, plain_samples("a"))
    assert [shard.split for shard in find_shards(f"{tmp_path}/{pattern}").shards] == expected


def test_a_shard_keeps_its_identity_when_moved_but_not_when_changed(tar):
    identity = Shard(Location.of(tar)).identity()
    moved = tar.rename(tar.with_name("moved.tar"))
    assert Shard(Location.of(moved)).identity() == identity
    assert Shard(Location.of(moved), "test").identity() != identity
    write_tar(moved, plain_samples("abd"))
    assert Shard(Location.of(moved)).identity() != identity
