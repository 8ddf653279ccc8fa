"""A strict tar reader, in one forward pass.

Hand-written because tarfile, webdataset and Ray's reader all stop silently, as if the tar were
complete, when it is truncated at a header or has a damaged header.
"""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa

from raycap.errors import RaycapError
from raycap.storage import Location

MAX_MEMBER_BYTES = 512 << 20
MAX_HEADER_BYTES = 1 << 20  # Of all the long names and pax records before one member.
_BLOCK = 512
_END_MARK = bytes(_BLOCK)
# More trailing zeros than this mean an unfinished download that had reserved its space.
_MAX_PADDING = 4 << 20
_EMPTY_TAR = 10240
_CHUNK = 1 << 20
_OCTAL = re.compile(rb"[0-7]*")
_DECIMAL = re.compile(rb"[0-9]{1,20}")
# The kinds of member, by their type flags.
_FILES = b"0\x007"
_LINKS_AND_SPARSE = b"12S"
_WITHOUT_CONTENT = b"123456"
_EXTENDED = b"xXgLK"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
}


class DamagedShard(RaycapError):
    def __init__(self, shard: Location, cause: str) -> None:
        super().__init__(shard, cause)
        self.shard, self.cause = shard, cause

    def __str__(self) -> str:
        return (
            f"{self.shard}: damaged shard: {self.cause}. Copy it or write it again, "
            "or go on without it with --skip-damaged."
        )


class Member(NamedTuple):
    name: str
    content: bytes
    offset: int | None  # The content's position in the file, unless that is compressed.
    too_large: bool = False  # Then its content was not kept.


class _HashingReader(io.RawIOBase):
    """Hashes what is read, and keeps I/O errors from being reported as a damaged shard."""

    def __init__(self, shard: Location, file: Any, hashed: bool) -> None:
        self.shard, self.file = shard, file
        self.digest = hashlib.sha256() if hashed else None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            content = self.file.read(len(buffer))
        except OSError as error:
            raise RaycapError(f"{self.shard}: cannot be read: {error}") from error
        if self.digest:
            self.digest.update(content)
        buffer[: len(content)] = content
        return len(content)


def is_tar(head: bytes) -> bool:
    """Whether a file's first block is a tar header."""
    try:
        _verify_checksum(head[:_BLOCK], 0)
    except ValueError:
        return False
    return True


def read_members(
    shard: Location, sha256: str | None, max_size: Callable[[str], int]
) -> Iterator[Member]:
    """Stream the files for which `max_size(name)` is not 0. Damage may show only at the end."""
    with shard.open() as file:
        source = _HashingReader(shard, file, hashed=bool(sha256))
        raw = io.BufferedReader(source, _CHUNK)
        head = raw.peek(_BLOCK)[:_BLOCK]
        unpack = next((u for magic, u in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        try:
            if unpack and not is_tar(head):
                yield from (m._replace(offset=None) for m in _members(unpack(raw), max_size))
            else:
                yield from _members(raw, max_size)
        except (ValueError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise DamagedShard(shard, str(error)) from error
        if source.digest and source.digest.hexdigest() != sha256:
            raise DamagedShard(shard, "its checksum differs from the manifest's")


def _members(stream: IO[bytes], max_size: Callable[[str], int]) -> Iterator[Member]:
    position, extended_bytes = 0, 0
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_BLOCK)) != _END_MARK:
        _verify_checksum(header, position)
        kind = header[156]
        size = _parse_size(header, None if kind in _EXTENDED else extended.get(b"size"), position)
        position += _BLOCK
        if kind in _EXTENDED:
            extended_bytes += size + _BLOCK
            if extended_bytes > MAX_HEADER_BYTES:
                raise ValueError(f"a header at byte {position:,} is over 1 MiB")
            extended |= _parse_extended(kind, _content(stream, size))
        else:
            path = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header)
            name = path.decode(errors="surrogateescape")
            size = 0 if kind in _WITHOUT_CONTENT else size
            if extended and any(key.startswith(b"GNU.sparse.") for key in extended):
                kind = ord("S")
            extended, extended_bytes = {}, 0
            if size > MAX_MEMBER_BYTES:
                raise ValueError(f"{name[:200]} is over {MAX_MEMBER_BYTES >> 20} MiB")
            limit = max_size(name)
            if limit and kind in _FILES and size <= limit:
                yield Member(name, _content(stream, size), position)
            else:
                position += _skip(stream, header, size)
                if limit and kind in _FILES + _LINKS_AND_SPARSE:
                    # An empty member makes its sample a reported problem rather than a silent gap.
                    yield Member(name, b"", None, too_large=size > limit)
        position += size + -size % _BLOCK
    if extended_bytes and b"path" in extended:
        raise ValueError(f"a member is missing at byte {position:,}")
    _check_end(stream, position)


def _verify_checksum(header: bytes, position: int) -> None:
    if len(header) < _BLOCK:
        raise ValueError(f"it is cut short at byte {position + len(header):,}")
    field = header[148:156]
    stated = _parse_number(field)
    # The low half of Adler-32 is one more than the sum of the bytes, and far quicker than sum().
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(field) + 8 * ord(" ")
    if not stated or (total - stated) % 65521:
        signed = sum(memoryview(header[:148] + b" " * 8 + header[156:]).cast("b"))  # Of old tars.
        if stated != signed:
            raise ValueError(f"no valid tar header at byte {position:,}")


def _parse_size(header: bytes, from_pax: bytes | None, position: int) -> int:
    if from_pax is None:
        size = _parse_number(header[124:136])
    else:
        size = int(from_pax) if _DECIMAL.fullmatch(from_pax) else None
    if size is None:
        raise ValueError(f"the header at byte {position:,} has no valid size")
    return size


def _parse_number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's form for large numbers.
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    return int(digits or b"0", 8) if _OCTAL.fullmatch(digits) else None


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _parse_extended(kind: int, content: bytes) -> dict[bytes, bytes]:
    """What a GNU long name or pax records say of the next member."""
    if kind == ord("L"):
        return {b"path": content.partition(b"\0")[0]}
    records, start = {}, 0
    while kind in b"xX" and start < len(content) and content[start]:
        length, space, _ = content[start : start + 20].partition(b" ")
        end = start + int(length) if space and length.isdigit() else start
        if not start + len(length) + 1 < end <= len(content):
            raise ValueError("a pax header is malformed")
        key, _, value = content[start + len(length) + 1 : end - 1].partition(b"=")
        records[key] = value
        start = end
    return records


def _content(stream: IO[bytes], size: int) -> bytes:
    content, padding = stream.read(size), -size % _BLOCK
    if len(content) < size or len(stream.read(padding)) < padding:
        raise ValueError("it is cut short inside a member")
    return content


def _skip(stream: IO[bytes], header: bytes, size: int) -> int:
    """Skip a member. Returns the size of the extra header blocks of a GNU sparse file."""
    extra = 0
    more = header[156] == ord("S") and header[482]
    while more and extra < MAX_HEADER_BYTES:
        extra += _BLOCK
        more = _content(stream, _BLOCK)[504]
    for start in range(0, size, _CHUNK):
        _content(stream, min(size - start, _CHUNK))
    return extra


def _check_end(stream: IO[bytes], position: int) -> None:
    # A header that was wiped to zeros looks like the end mark.
    limit = _MAX_PADDING if position else _EMPTY_TAR
    while rest := stream.read(1 << 16):
        if rest.count(0) < len(rest):
            raise ValueError(f"data follows the end mark at byte {position:,}")
        limit -= len(rest)
        if limit < 0:
            raise ValueError(f"it holds only zeros from byte {position:,} on")
