import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.data.shards import Shard, read_shard
from raycap.data.shards.members import max_member_size
from raycap.data.shards.tars import MAX_MEMBER_BYTES, DamagedShard, read_members
from raycap.errors import RaycapError
from raycap.storage import Location

PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}
DIALECTS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


class Stream:
    """A shard that can only be read forwards."""

    def __init__(self, content):
        self.read = io.BytesIO(content).read

    def open(self):
        return self

    __enter__ = open

    def __exit__(self, *_):
        pass


def read(content, allowed=lambda _: MAX_MEMBER_BYTES):
    return list(read_members(Stream(content), None, allowed))


def random_tar(rng, dialect, members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=dialect, pax_headers={"comment": "x"}) as tar:
        for _ in range(members):
            parts = ["".join(rng.choices("aB .é猫", k=rng.randint(1, 20))) for _ in range(4)]
            longest = 2 if dialect == tarfile.USTAR_FORMAT else 4
            info = tarfile.TarInfo("/".join(parts[: rng.randint(1, longest)]))
            info.type = rng.choice([tarfile.REGTYPE] * 4 + [tarfile.DIRTYPE, tarfile.SYMTYPE])
            content = rng.randbytes(rng.choice([0, 1, 511, 512, 513]) * info.isfile())
            info.size, info.mtime, info.linkname = len(content), 1.5, "target" * info.issym()
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("packer", PACKERS)
def test_it_reads_what_tarfile_reads(dialect, packer):
    content = random_tar(random.Random(f"{dialect}{packer}"), dialect, 60)
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        expected = [
            (
                info.name,
                tar.extractfile(info).read(),
                info.offset_data if packer == "plain" else None,
            )
            if info.isfile()
            else (info.name, b"", None)
            for info in tar
            if not info.isdir()
        ]
    assert [member[:3] for member in read(PACKERS[packer](content))] == expected


@pytest.mark.parametrize(
    ("dialect", "packer"),
    [(dialect, "plain") for dialect in DIALECTS] + [(DIALECTS[1], p) for p in list(PACKERS)[1:]],
)
def test_a_tar_cut_at_any_byte_is_never_a_shorter_good_one(dialect, packer):
    content = PACKERS[packer](random_tar(random.Random(5), dialect, 3))
    whole, refused = read(content), 0
    assert len(whole) >= 2
    for length in range(min(len(content), len(content.rstrip(b"\0")) + 1600)):
        try:
            assert read(content[:length]) == whole
        except DamagedShard:
            refused += 1
    assert refused >= len(content.rstrip(b"\0"))


def test_any_changed_byte_of_a_header_is_noticed():
    content = random_tar(random.Random(1), tarfile.USTAR_FORMAT, 2)
    for index in [*range(154), *range(156, 512)]:
        with pytest.raises(DamagedShard):
            read(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header("a.jpg", 1 << 40), "over 512 MiB"),
        (header("x", 1 << 32, tarfile.XHDTYPE), "over 1 MiB"),
        (header("x", 1 << 32, tarfile.GNUTYPE_LONGNAME), "over 1 MiB"),
        (header("x", 0, tarfile.XHDTYPE) * 3000, "over 1 MiB"),
        (header("x", 512, tarfile.XHDTYPE) + b"0 a=b\n".ljust(2048), "malformed"),
        (bytes(1 << 16), "only zeros"),
        (header("a.jpg", 0) + bytes(5 << 20), "only zeros"),
    ],
    ids=range(7),
)
def test_limits(content, message):
    with pytest.raises(DamagedShard, match=message):
        read(content)


def test_large_members_that_are_of_no_use_are_not_held():
    size = 20 << 20
    parts = [header("a.txt", size), bytes(size), header("a.pkl", size), bytes(size + 1024)]
    content = gzip.compress(b"".join(parts), 1)
    tracemalloc.start()
    members, (_, peak) = read(content, max_member_size), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert members == [(name, b"", None, True) for name in ("a.txt", "a.pkl")] and peak < size / 2


@pytest.mark.parametrize("packer", PACKERS)
def test_a_failed_read_is_not_damage(packer):
    stream = Stream(b"")
    pieces = [PACKERS[packer](random_tar(random.Random(0), DIALECTS[0], 30))[:700]]

    def read_once(_):
        if not pieces:
            raise OSError("connection reset")
        return pieces.pop()

    stream.read = read_once
    with pytest.raises(RaycapError, match="cannot be read: connection reset") as failure:
        list(read_members(stream, None, len))
    assert not isinstance(failure.value, DamagedShard)


def test_a_name_that_begins_like_bzip2(tmp_path):
    (tmp_path / "a.tar").write_bytes(header("BZh9.jpg", 0) + bytes(1024))
    assert [m.name for m in read_members(Location.of(tmp_path / "a.tar"), None, len)] == [
        "BZh9.jpg"
    ]


def written(members, dialect=tarfile.PAX_FORMAT, **pax):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=dialect, encoding="utf-8") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.pax_headers = len(content), pax
            tar.addfile(info, io.BytesIO(content))
    return file.getvalue()


def names(longest):
    """Of any bytes that a file's name can hold, in UTF-8 or not."""
    part = st.binary(min_size=1, max_size=longest).map(lambda b: b.translate(None, b"\0/") or b"_")
    parts = st.lists(
        part | st.sampled_from([b"n" * longest, "é 猫=\n".encode()]), min_size=1, max_size=2
    )
    return parts.map(lambda some: b"/".join(some).decode(errors="surrogateescape"))


CONTENTS = st.binary() | st.sampled_from([bytes(511), bytes(512), bytes(1024), header("a.jpg", 9)])


@given(st.data(), st.sampled_from(DIALECTS), st.sampled_from(list(PACKERS)))
def test_what_tarfile_writes_is_read_back(data, dialect, packer):
    longest = 100 if dialect == tarfile.USTAR_FORMAT else data.draw(st.sampled_from([49, 100, 600]))
    members = data.draw(st.lists(st.tuples(names(longest), CONTENTS), max_size=5))
    tar = written(members, dialect)
    found = read(PACKERS[packer](tar))
    assert [(member.name, member.content) for member in found] == members
    for _, content, offset, _ in found if packer == "plain" else ():
        assert tar[offset : offset + len(content)] == content


FIELDS = st.sampled_from(["captions", "caption", "file_name", "image_id", "split", "tags", "text"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["a dog", "val", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=5,
)
SAMPLE_FILES = st.tuples(
    st.from_regex(r"[ab](\.seg|\.en)?\.(jpg|txt|json)", fullmatch=True),
    st.binary() | VALUES.map(lambda value: json.dumps(value).encode()),
)


@st.composite
def spoilt_tars(draw):
    """With the checksums made right again, or no change to a header would get past them."""
    members = draw(st.lists(SAMPLE_FILES, min_size=1, max_size=4))
    tar = bytearray(written(members, draw(st.sampled_from(DIALECTS))))
    headers = [start for start in range(0, len(tar), 512) if tar.startswith(b"ustar", start + 257)]
    places = st.sampled_from([0, 124, 134, 156, 482]) | st.integers(0, 511)
    values = st.sampled_from(b"xgLKS12-8\x80\xff") | st.integers(0, 255)
    changes = st.lists(st.tuples(st.sampled_from(headers), places, values), max_size=2)
    for start, place, value in draw(changes):
        tar[start + place] = value
        tar[start + 148 : start + 156] = b" " * 8
        tar[start + 148 : start + 155] = b"%06o\0" % sum(tar[start : start + 512])
    return bytes(tar)


@given(
    spoilt_tars() | st.binary(), st.sampled_from(list(PACKERS)), st.none() | st.integers(0, 3000)
)
def test_any_bytes_give_samples_or_one_clear_error(content, packer, cut):
    try:
        items = list(read_shard(Shard(Stream(PACKERS[packer](content)[:cut]))))
    except DamagedShard as error:
        assert error.cause and "int()" not in error.cause
    else:
        assert all(
            item.entry.text_count if hasattr(item, "entry") else item.cause for item in items
        )


@pytest.mark.parametrize("size", ["x", "-1", "1_0", "9" * 5000], ids=range(4))
def test_a_pax_size_that_is_no_number_is_named(size):
    with pytest.raises(DamagedShard, match=r"the header at byte .* has no valid size"):
        read(written([("a.jpg", b"")], size=size))


@pytest.mark.parametrize("size", [b"8", b"-1", b"1_0", b"\xff"])
def test_a_size_field_that_is_no_number_is_named(size):
    block = bytearray(header("a.jpg", 0))
    block[124:136], block[148:156] = size.ljust(12, b"\0"), b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    with pytest.raises(DamagedShard, match="the header at byte 0 has no valid size"):
        read(bytes(block) + bytes(1024))


def test_a_sparse_file_in_pax_form_is_not_taken_for_its_packed_content():
    pax = {"GNU.sparse.major": "1", "GNU.sparse.name": "a.jpg"}
    content = written([("GNUSparseFile.0/a.jpg", b"1\n0\n4\n")], **pax)
    assert read(content) == [("a.jpg", b"", None, False)]


def test_a_file_name_that_is_no_unicode_is_refused_without_captions_too():
    """caption-shards could not write it to Parquet."""
    content = written([("a.jpg", b"x"), ("a.json", b'{"file_name": "\\ud800.jpg"}')])
    [problem] = read_shard(Shard(Stream(content)), need_captions=False)
    assert "surrogate" in problem.cause
