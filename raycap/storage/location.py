"""A file or folder anywhere, behind one set of methods. Every write is complete or absent."""

import contextlib
import errno
import functools
import json
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa

from raycap.errors import RaycapError
from raycap.storage.store import ArrowStore, DiskStore, Info, Store

_LOGIN = re.compile(r"^(s3|https?|hf)://(?:[^/]*|[^/:]*:(?!\d+/).*)@", re.IGNORECASE)
_QUERY = re.compile(r"^((?:s3|https?)://[^?]*)\?.*=", re.IGNORECASE)
_DISK = DiskStore()
_OPENING = threading.Lock()


@functools.cache
def _remote_store(scheme: str, host: str) -> Store:
    # Imported here: each takes a while to load, and most commands need none.
    if scheme == "s3://":
        from raycap.storage.s3 import S3Store

        return S3Store(host)
    if scheme in ("http://", "https://"):
        from raycap.storage.web import WebStore

        return WebStore(scheme + host)
    if scheme == "hf://":
        from raycap.storage.web import HubStore

        return HubStore(scheme + host)
    return ArrowStore(scheme + host)


def _refuse_secrets(uri: str) -> None:
    """A URI is printed and stored with the run, so it may hold no password and no signature."""
    if login := _LOGIN.match(uri):
        shown = f"{login[1]}://…@{uri[login.end() :].partition('?')[0]}"
    elif query := _QUERY.match(uri):
        shown = f"{query[1]}?…"
    else:
        return
    raise RaycapError(
        f"{shown}: a login or a query in a URI would end up in logs. Leave it out, and use the "
        "service's own environment variables, an AWS profile or ~/.netrc."
    )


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
            _refuse_secrets(text)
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
    def is_on_hub(self) -> bool:
        return self.uri.startswith("hf://")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """The URI without its scheme, which is how a Store names the file."""
        return self.uri.split("://", 1)[-1]

    @property
    def scheme(self) -> str:
        return self.uri.removesuffix(self.path)

    @property
    def store(self) -> Store:
        if self.is_local:
            return _DISK
        with _OPENING:
            return _remote_store(self.scheme, self.path.partition("/")[0])

    def info(self) -> Info:
        return self.store.info(self.path)

    def stamp(self) -> tuple[int | None, int | str | None]:
        """A file's size, and something that changes when it is written again."""
        info = self.info()
        return info.size, info.version if info.mtime_ns is None else info.mtime_ns

    def exists(self) -> bool:
        info = self.info()
        return info.is_file or info.is_dir

    def is_dir(self) -> bool:
        return self.info().is_dir

    def is_file(self) -> bool:
        return self.info().is_file

    def children(self) -> list["Location"]:
        found = self.store.entries(self.path, recursive=False)
        return [Location(self.scheme + path) for path in sorted(found)]

    def files(self) -> list["Location"]:
        """Every file below this folder, in sorted order."""
        found = self.store.entries(self.path, recursive=True)
        return [Location(self.scheme + path) for path in sorted(found) if found[path].is_file]

    def relative_to(self, folder: "Location") -> str:
        return self.uri.removeprefix(folder.uri).lstrip("/")

    def open(self) -> pa.NativeFile:
        with self._reading():
            return self.store.open(self.path)

    def read_bytes(self) -> bytes:
        with self._reading():
            return self.store.read(self.path)

    def read_range(self, offset: int, size: int) -> bytes:
        with self._reading():
            return self.store.read(self.path, offset, size)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise RaycapError(f"{self}: no such file.") from error
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise RaycapError(f"{self}: cannot be read: {cause}.") from error

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise RaycapError(f"{self}: not valid JSON: {error}") from error

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Yield a file that appears here whole when the block ends, and not at all if it fails."""
        folder = Path(self.parent.path if self.is_local else tempfile.gettempdir())
        partial = folder / f".{uuid.uuid4().hex}.partial"
        file = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                if self.is_local:
                    # After a power cut, the name must not stand for bytes that never arrived.
                    file.flush()
                    os.fsync(file.fileno())
            self.store.commit(partial, self.path)
        except OSError as error:
            explain_full_disk(error, self, folder)
            if file is None:
                raise RaycapError(f"{self}: cannot be written: {error.strerror}.") from error
            raise
        finally:
            if file:
                partial.unlink(missing_ok=True)

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as file:
            file.write(content)

    def write_json(self, content: Any, indent: int | None = 1) -> None:
        self.write_bytes(json.dumps(content, indent=indent).encode() + b"\n")

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.writing() as copy:
            shutil.copyfileobj(source, copy)

    def copy_folder(self, target: "Location", last: str = "") -> None:
        """Copy every file; the marker named `last` goes after the others."""
        for file in sorted(self.files(), key=lambda file: file.name == last):
            file.copy_to(target / file.relative_to(self))

    @contextlib.contextmanager
    def local_folder(self) -> Iterator[Path]:
        """This folder on disk while the block lasts, for libraries that read nothing else."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.copy_folder(Location(folder))
            yield Path(folder)

    def remove(self) -> None:
        self.store.remove(self.path)


def explain_full_disk(error: OSError, file: object, folder: object) -> None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise RaycapError(
            f"{file}: cannot be written, as the disk of {folder} is full. Make room, and run the "
            "command again: all that was finished is kept."
        ) from error
