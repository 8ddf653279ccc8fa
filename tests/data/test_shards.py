import gzip
import json
import random

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.listing import list_files
from raycap.data.readers import open_source
from raycap.data.samples import Entry, Problem, Sample
from raycap.data.shards.shard import Shard, read_shard, write_shard
from raycap.data.shards.shard_set import find_shards
from raycap.data.shards.tars import DamagedShard
from raycap.errors import RaycapError
from raycap.storage import Location, fingerprint
from tests.datasets import (
    image_bytes,
    noise_bytes,
    plain_samples,
    random_caption,
    write_files,
    write_tar,
)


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


def outline(path, names, **known):
    """Each text member holds its own name."""
    members = [(n, image_bytes() if n.endswith(("png", "jpg")) else n.encode()) for n in names]
    return [
        (item.entry.file_name, *item.entry.captions)
        if isinstance(item, Sample)
        else item.cause[:12]
        for item in read(write_tar(path / "s.tar", members), **known)
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("1.caption.txt 1.jpg 2.caption.txt 2.jpg", ["1.jpg 1.caption.txt", "2.jpg 2.caption.txt"]),
        ("1.jpg 1.seg.png 1.txt", ["1.jpg 1.txt"]),
        ("1.depth.png 1.jpg 1.txt 1.pkl", ["1.jpg 1.txt"]),
        ("1.caption.txt 1.image.png", ["1.image.png 1.caption.txt"]),
        ("my.cat.jpg my.cat.seg.png my.cat.txt", ["my.cat.jpg my.cat.txt"]),
        ("1.jpg 1.jpg.txt", ["1.jpg 1.jpg.txt"]),
        ("a.jpg a.txt a.left.jpg a.left.txt", ["a.jpg a.txt", "a.left.jpg a.left.txt"]),
        ("README.txt ./d/1.jpg ./d/1.TXT 0_stats.json .DS_Store", ["d/1.jpg ./d/1.TXT"]),
    ],
)
def test_members_make_samples(tmp_path, names, expected):
    assert outline(tmp_path, names.split()) == [tuple(one.split()) for one in expected]


def test_no_image_is_lost_unreported(tmp_path):
    assert outline(tmp_path, ["1.jpg", "1.txt", "1.5.jpg"])[1] == "has no capti"
    assert outline(tmp_path, ["1.jpg", "1.txt", "1.jpg", "1.txt"])[0] == "a later imag"


def test_the_caption_among_several_texts_is_named(tmp_path):
    names = ["1.de.txt", "1.en.txt", "1.jpg"]
    assert outline(tmp_path, names) == ["has differen"]
    assert outline(tmp_path, names, caption_fields=("en.txt",)) == [("1.jpg", "1.en.txt")]


def test_a_json_field_is_found_or_named(tmp_path):
    meta = json.dumps({"TEXT": "found", "blip": {"long": "named"}, "part": "dev"}).encode()
    tar = write_tar(tmp_path / "s.tar", [("1.png", image_bytes()), ("1.json", meta)])
    configs = DataConfig(), DataConfig(caption_column=["blip.long"], split_column="part")
    plain, named = (open_source(str(tar), config).shards[0] for config in configs)
    entries = [next(read_shard(shard)).entry for shard in (plain, named)]
    assert [(e.captions, e.split) for e in entries] == [(["found"], None), (["named"], "val")]
    assert named.identity() != plain.identity() != Shard(Location.of(tar)).identity()
    as_stored = open_source(str(tar), DataConfig(clean=False)).shards[0]
    assert as_stored.identity() == Shard(Location.of(tar)).identity()


def test_a_shards_identity_is_as_stored_caches_have_it():
    shard = Shard(Location("anywhere"), "train", sha256="0" * 64)
    assert shard.identity() == fingerprint("0" * 64, "train")


def test_img2datasets_folder_with_a_gap(tmp_path):
    for number in (0, 2):
        write_tar(tmp_path / f"0000{number}.tar", plain_samples([f"{number}0", f"{number}1"]))
        write_files(tmp_path, {f"0000{number}_stats.json": "{}", f"0000{number}.parquet": "PAR1"})
    whole, numbered = (find_shards(f"{tmp_path}/{end}") for end in ("", "{00000..00002}.tar"))
    assert whole.shards == numbered.shards and len(whole.shards) == 2
    assert not whole.warnings and "00001.tar" in numbered.warnings[0]
    pattern = f"{tmp_path}/{{00000..00002}}.tar"
    with pytest.raises(RaycapError, match=r"00001\.tar.*33\.3% .*max_rejected=0\.34"):
        open_source(pattern, DataConfig())
    counted = inspect_dataset(pattern, DataConfig(max_rejected=0.34)).read_stats
    assert (counted.used, counted.rejected) == (4, 2)


def test_keys_that_restart_in_each_shard_get_its_name(tmp_path):
    for name in ("a/0.tar", "b/0.tar"):
        write_tar(tmp_path / name, plain_samples("01"))

    def names(**config):
        shards = open_source(str(tmp_path), DataConfig(**config)).shards
        return [sample.entry.image_id for shard in shards for sample in read_shard(shard)]

    assert names() == ["a/0.tar/0.png", "a/0.tar/1.png", "b/0.tar/0.png", "b/0.tar/1.png"]
    assert names(prefix_keys=False) == ["0.png", "1.png"] * 2


def test_a_shard_of_any_name_is_known_by_content(tar):
    assert len(find_shards(str(tar.rename(tar.with_name("download")))).shards) == 1


def test_a_remote_pattern_is_asked_only_for_its_names(monkeypatch):
    asked = []
    monkeypatch.setattr(Location, "info", lambda _: 1 / 0)
    monkeypatch.setattr(Location, "is_file", lambda self: asked.append(self.name) or True)
    listing = list_files(Location("https://host.invalid/{0..1}.tar"))
    assert sorted(asked) == [file.name for file in listing.files] and len(asked) == 2


def test_a_manifest_names_nothing_outside_its_folder(tmp_path):
    row = {"path": "../x.tar", "split": "train", "samples": 1, "sha256": "0", "bytes": 1}
    manifest = {"format": "raycap-shards", "format_version": 1, "shards": [row], "problems": []}
    with pytest.raises(RaycapError, match="leaves its folder"):
        find_shards(str(write_files(tmp_path, {"manifest.json": json.dumps(manifest)})))


@pytest.mark.parametrize("seed", range(5))
def test_written_samples_are_read_back(tmp_path, seed):
    rng = random.Random(seed)

    def texts(least):
        return [random_caption(rng) for _ in range(rng.randint(least, 3))]

    entries = [
        Entry(rng.choice([n, f"{n}"]), random_caption(rng), texts(1), "val", {"n": [n]}, texts(0))
        for n in range(20)
    ]
    samples = [Sample(f"{n:x}", entry, noise_bytes(n)) for n, entry in enumerate(entries)]
    shard = write_shard(Location.of(tmp_path / "s.tar"), "val", samples)
    found = list(read_shard(shard))
    assert [(s.key, s.entry, s.image) for s in found] == [
        (s.key, s.entry, s.image) for s in samples
    ]
    assert all(shard.location.read_range(*sample.extent) == sample.image for sample in found)


def year_folders(tmp_path, meta):
    for name in ("train2017/0", "train2017/1", "val2017/0", "extra/0"):
        key = name.replace("/", "-")
        members = [*plain_samples([key]), (f"{key}.json", json.dumps(meta).encode())]
        write_tar(tmp_path / f"{name}.tar", members)
    return str(tmp_path)


@pytest.mark.parametrize("pattern", ["", "/*/*.tar"])
def test_folders_such_as_val2017_state_the_split_of_shards(tmp_path, pattern):
    found = open_source(year_folders(tmp_path, {}) + pattern, DataConfig())
    splits = [sample.entry.split for shard in found.shards for sample in read_shard(shard)]
    assert splits == [None, "train", "train", "val"] and not found.warnings


def test_a_split_field_outranks_such_folders(tmp_path):
    found = open_source(year_folders(tmp_path, {"split": "test"}), DataConfig())
    assert {sample.entry.split for shard in found.shards for sample in read_shard(shard)} == {
        "test"
    }


def test_without_split_folders_shards_keep_their_identities(tmp_path):
    found = open_source(
        data := year_folders(tmp_path, {}), DataConfig(split_folders=False, clean=False)
    )
    assert found.shards == [Shard(file) for file in Location(data).files()]
    assert found.shards == find_shards(data).shards, "caption-shards names its files by them"


def test_a_heic_counts_unless_its_conversion_is_beside_it(tmp_path):
    files = {"1.HEIC": b"x", "1.jpg": b"x", "1.txt": b"a dog", "2.heic": b"x", "2.txt": b"a cat"}
    samples = read(write_tar(tmp_path / "a.tar", list(files.items())))
    assert [sample.entry.file_name for sample in samples] == ["1.jpg", "2.heic"]
    table = open_source(str(write_files(tmp_path / "loose", files)), DataConfig())
    assert list(table.records) == ["1.jpg", "2.heic"]


def test_a_shards_own_name_must_be_utf8(tmp_path):
    write_tar(tmp_path / "caf\udce9.tar", plain_samples("a"))
    with pytest.raises(RaycapError, match="path is not UTF-8"):
        find_shards(str(tmp_path))
