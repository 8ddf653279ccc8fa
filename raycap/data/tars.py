"""A strict tar reader.

Our own, because tarfile, the webdataset library and Ray's reader all take a tar that is cut at a
header, or has one damaged header, for a shorter good one.
"""

import gzip
import hashlib
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

from raycap.errors import RaycapError
from raycap.storage import Location

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 16
MAX_MEMBER_BYTES = 512 << 20


class DamagedShard(RaycapError):
    def __init__(self, shard: Location, cause: str) -> None:
        super().__init__(shard, cause)
        self.shard, self.cause = shard, cause

    def __str__(self) -> str:
        return f"{self.shard}: damaged shard: {self.cause}. Copy it or write it again."


class Member(NamedTuple):
    name: str
    content: bytes
    offset: int | None  # Of the content in the file, if it lies there as it is.


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # A block of zeros: the true end mark.
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


class _Digesting:
    """Hashes what passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.digest = file, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        content = self.file.read(size) if size >= 0 else self.file.read()
        self.digest.update(content)
        return content


def read_members(shard: Location, sha256: str | None = None) -> Iterator[Member]:
    """Stream each file. Only reaching the end proves the tar whole."""
    with shard.open() as file:
        compressed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        raw: Any = _Digesting(file) if sha256 else file
        try:
            for member in _members(gzip.GzipFile(fileobj=raw, mode="rb") if compressed else raw):
                yield member._replace(offset=None) if compressed else member
        except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DamagedShard(shard, str(error)) from error
        if sha256 and raw.digest.hexdigest() != sha256:
            raise DamagedShard(shard, "its checksum differs from the manifest's")


def _members(stream: Any) -> Iterator[Member]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader, bufsize=_CHUNK) as archive:
        while member := archive.next():
            if member.size > MAX_MEMBER_BYTES:
                raise tarfile.ReadError(f"{member.name} is over {MAX_MEMBER_BYTES >> 20} MiB")
            if member.islnk() or member.issym():
                # An empty member makes its sample a reported problem rather than a silent gap.
                yield Member(member.name, b"", None)
            elif content := archive.extractfile(member):
                offset = None if member.issparse() else member.offset_data
                yield Member(member.name, content.read(), offset)
        # A header that was wiped to zeros looks like the end mark.
        while rest := archive.fileobj.read(_CHUNK):
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"data follows the end mark at byte {archive.offset:,}")
