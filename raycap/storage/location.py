"""A file or folder anywhere, behind one set of methods. Every write is complete or absent.

Ray takes a location as a pyarrow filesystem and a path. That is made of the same methods, because
pyarrow's own S3 client would have other credentials and retries, and asks a metadata service.
"""

import contextlib
import errno
import functools
import io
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
from typing import Any, BinaryIO, NoReturn, Self

import pyarrow as pa
from pyarrow import fs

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

    def files(self, closed: list[str] | None = None) -> list["Location"]:
        """Every file below this folder, in sorted order. `closed` gets the unreadable folders."""
        found = self.store.entries(self.path, recursive=True)
        if closed is not None and self.is_local:
            folders = (path for path in sorted(found) if found[path].is_dir)
            closed += [path for path in folders if not os.access(path, os.R_OK | os.X_OK)]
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
                if self.is_local:
                    _copy_permissions(Path(self.path), partial)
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


def _copy_permissions(old: Path, new: Path) -> None:
    """A private file stays private, and a shared one its group's. Only root can set the owner."""
    with contextlib.suppress(OSError):  # There is no old file, or the disk has no permissions.
        status = old.stat()
        new.chmod(status.st_mode & 0o777 | 0o400)
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)


def explain_full_disk(error: OSError, file: object, folder: object) -> None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise RaycapError(
            f"{file}: cannot be written, as the disk of {folder} is full. Make room, and run the "
            "command again: all that was finished is kept."
        ) from error


def as_filesystem(place: Location) -> tuple[fs.FileSystem, str]:
    """The pyarrow filesystem that holds `place`, and its path there."""
    if place.is_local:
        return fs.LocalFileSystem(), place.path
    return fs.PyFileSystem(_Handler(place.scheme)), place.path


def location_on(files: fs.FileSystem, path: str) -> Location | None:
    """The reverse of `as_filesystem`, or None for a remote filesystem that it did not make."""
    handler = getattr(files, "handler", None)
    if isinstance(handler, _Handler):
        return handler.location(path)
    return Location.of(path) if isinstance(files, fs.LocalFileSystem) else None


class _Handler(fs.FileSystemHandler):
    def __init__(self, scheme: str) -> None:
        self.scheme = scheme

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and other.scheme == self.scheme

    def location(self, path: str) -> Location:
        return Location(self.scheme + self.normalize_path(path))

    def get_type_name(self) -> str:
        return self.scheme.removesuffix("://")

    def normalize_path(self, path: str) -> str:
        return path.rstrip("/")

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [_file_info(path, self.location(path).info()) for path in paths]

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        folder = self.location(selector.base_dir)
        found = folder.store.entries(folder.path, selector.recursive)
        # S3 lists no folders below the first, and pyarrow copies files only into listed ones.
        for path in list(found):
            parent = path.rpartition("/")[0]
            while len(parent) > len(folder.path):
                found.setdefault(parent, Info(is_dir=True))
                parent = parent.rpartition("/")[0]
        return [_file_info(path, found[path]) for path in sorted(found)]

    def open_input_file(self, path: str) -> pa.NativeFile:
        return self.location(path).open()

    def open_output_stream(self, path: str, metadata: object) -> pa.NativeFile:
        return pa.PythonFile(_Upload(self.location(path)), mode="w")

    def delete_file(self, path: str) -> None:
        self.location(path).remove()

    def create_dir(self, path: str, recursive: bool) -> None:
        """Object stores have no folders to create."""

    def _unsupported(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"Use a client for {self.scheme} to change these files.")

    open_input_stream = open_input_file
    delete_dir = delete_file
    move = copy_file = open_append_stream = _unsupported
    delete_dir_contents = delete_root_dir_contents = _unsupported


class _Upload(io.BytesIO):
    def __init__(self, target: Location) -> None:
        super().__init__()
        self.target = target

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self.target.write_bytes(content)


def _file_info(path: str, info: Info) -> fs.FileInfo:
    if info.is_file:
        return fs.FileInfo(path, fs.FileType.File, size=info.size)
    return fs.FileInfo(path, fs.FileType.Directory if info.is_dir else fs.FileType.NotFound)
