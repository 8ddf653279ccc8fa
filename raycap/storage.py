"""Locations as URIs, writes that are complete or absent, and fingerprints."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import pyarrow as pa
from pyarrow import fs

from raycap.errors import RaycapError

T = TypeVar("T")
R = TypeVar("R")
_REQUESTS_AT_ONCE = 16


def each(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` for small requests, which on an object store are mostly waiting."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(request, items))


def fingerprint(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def stable_hash(text: str) -> int:
    """63 bits that are the same in every process and release."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@functools.cache
def _remote_filesystem(root: str) -> fs.FileSystem:
    try:
        return fs.FileSystem.from_uri(root)[0]
    except (pa.ArrowException, OSError) as error:
        raise RaycapError(f"{root}: cannot be opened: {error}") from error


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder. It holds only its URI, so it travels between processes."""

    uri: str

    @classmethod
    def of(cls, place: "str | os.PathLike[str] | Location") -> Self:
        # Absolute, because Ray's workers have working folders of their own. pathlib would follow
        # symlinks, and fail on a name such as ~tmp.jpg.
        text = str(place).removeprefix("file://")
        if "://" in text:
            return cls(text.rstrip("/"))
        return cls(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """The name by which the filesystem knows it."""
        return self.uri.split("://", 1)[-1]

    @property
    def _scheme(self) -> str:
        return self.uri.removesuffix(self.path)

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return fs.LocalFileSystem()
        return _remote_filesystem(self._scheme + self.path.partition("/")[0])

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def stamp(self) -> tuple[int | None, int | str | None]:
        """A file's size, and something that changes when it is written again."""
        info = self.info()
        return info.size, info.mtime_ns

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_dir(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def is_file(self) -> bool:
        return bool(self.info().type == fs.FileType.File)

    def children(self) -> list["Location"]:
        return [place for place, _ in self._list(recursive=False)]

    def files(self) -> list["Location"]:
        """Every file below this folder, in sorted order."""
        return [place for place, info in self._list(recursive=True) if info.is_file]

    def _list(self, recursive: bool) -> list[tuple["Location", fs.FileInfo]]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            found = sorted(self.filesystem.get_file_info(selector), key=lambda info: info.path)
        except UnicodeDecodeError as error:
            name = error.object.decode(errors="backslashreplace")
            raise RaycapError(f"{name}: this file's name is not UTF-8. Rename it.") from error
        return [(Location(self._scheme + info.path), info) for info in found]

    def relative_to(self, folder: "Location") -> str:
        return self.uri.removeprefix(folder.uri).lstrip("/")

    def open(self) -> pa.NativeFile:
        try:
            return self.filesystem.open_input_file(self.path)
        except FileNotFoundError as error:
            raise RaycapError(f"{self}: no such file.") from error
        except OSError as error:
            raise RaycapError(f"{self}: cannot be read: {error}") from error

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_range(self, offset: int, size: int) -> bytes:
        with self.open() as file:
            return bytes(file.read_at(size, offset))

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise RaycapError(f"{self}: not valid JSON: {error}") from error

    def read_versioned(self, newest: int) -> dict[str, Any]:
        """Read one of raycap's own JSON files, refusing those of a later release."""
        content = self.read_json()
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise RaycapError(f"{self}: has no format_version, so raycap did not write it.")
        if version > newest:
            raise RaycapError(
                f"{self}: has format version {version}, and this raycap reads up to {newest}. "
                "Upgrade raycap."
            )
        return dict(content)

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Yield a file that appears here whole when the block ends, and not at all if it fails."""
        # A stream to an object store commits on close even after an error, so spool it first.
        folder = Path(self.parent.path if self.is_local else tempfile.gettempdir())
        partial = folder / f".{uuid.uuid4().hex}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = partial.open("wb")
        except OSError as error:
            raise RaycapError(f"{self}: cannot be written: {error.strerror}.") from error
        try:
            with file:
                yield file
            if self.is_local:
                partial.replace(self.path)
            else:
                fs.copy_files(str(partial), self.path, destination_filesystem=self.filesystem)
        finally:
            partial.unlink(missing_ok=True)

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as file:
            file.write(content)

    def write_json(self, content: Any, indent: int | None = 1) -> None:
        self.write_bytes(json.dumps(content, indent=indent).encode() + b"\n")

    def copy_folder(self, target: "Location", last: str = "") -> None:
        """Copy every file; the marker named `last` goes after the others."""
        for file in sorted(self.files(), key=lambda file: file.name == last):
            with file.open() as source, (target / file.relative_to(self)).writing() as copy:
                shutil.copyfileobj(source, copy)

    @contextlib.contextmanager
    def local_folder(self) -> Iterator[Path]:
        """This folder on disk, for libraries that read nothing else."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.copy_folder(Location(folder))
            yield Path(folder)

    def remove(self) -> None:
        if self.is_dir():
            self.filesystem.delete_dir(self.path)
        elif self.exists():
            self.filesystem.delete_file(self.path)
