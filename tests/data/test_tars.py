import bz2
import gzip
import io
import lzma
import random
import tarfile
import tracemalloc

import pyarrow as pa
import pytest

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
    assert members == [("a.txt", b"", None, True)] and peak < size / 2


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
