"""What raycap needs of a place that keeps files, and the stores for disks and pyarrow's schemes.

A path is a URI without its scheme. Disks are listed by hand, because pyarrow's listing never ends
at a link cycle, and fails at a closed folder or a name that is not UTF-8.
"""

import errno
import functools
import os
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa
from pyarrow import fs

from raycap.errors import RaycapError
from raycap.progress import say

T = TypeVar("T")
R = TypeVar("R")
MAX_CONCURRENCY = 16
SECONDS_TO_SETTLE = 2.0  # Longer than a read and then a write of a small file should take.
# Links among folders multiply the paths to a file, even without a cycle.
_MAX_PATHS_THROUGH_A_LINK = 16
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def thread_map(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` for small requests, which on an object store are mostly waiting."""
    threads = ThreadPoolExecutor(MAX_CONCURRENCY)
    try:
        return list(threads.map(request, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Info:
    is_file: bool = False
    is_dir: bool = False
    size: int | None = None
    mtime_ns: int | None = None
    version: str | None = None  # An ETag, or the like.


class Store(Protocol):
    """Reading what is not there raises FileNotFoundError."""

    def info(self, path: str) -> Info: ...

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]: ...

    def open(self, path: str) -> pa.NativeFile: ...

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes: ...

    def commit(self, finished: Path, path: str) -> None:
        """Make a local file appear at `path`, whole or not at all."""

    def remove(self, path: str) -> None: ...


class ArrowStore:
    """The pyarrow filesystem for the scheme and host in `root`, or without one the local disk."""

    def __init__(self, root: str | None = None) -> None:
        self.files = fs.LocalFileSystem()
        # raycap's paths begin with the URI's host. pyarrow's may begin with a bucket or a slash.
        self.host = self.top = ""
        if root:
            try:
                self.files, child = fs.FileSystem.from_uri(f"{root}/_")
            except (pa.ArrowException, OSError) as error:
                raise RaycapError(f"{root}: cannot be opened: {error}") from error
            self.host = f"{root.partition('://')[2]}/"
            self.top = child.removesuffix("_")

    def info(self, path: str) -> Info:
        return _arrow_info(self.files.get_file_info(self._arrow_path(path)))

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        path = self._arrow_path(folder)
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        try:
            found = self.files.get_file_info(selector)
            return {self.host + x.path.removeprefix(self.top): _arrow_info(x) for x in found}
        except UnicodeDecodeError as error:
            name = error.object.decode(errors="backslashreplace")
            raise RaycapError(f"{name}: this file's name is not UTF-8. Rename it.") from error

    def open(self, path: str) -> pa.NativeFile:
        return self.files.open_input_file(self._arrow_path(path))

    def read(self, path: str, offset: int = 0, size: int | None = None) -> bytes:
        with self.open(path) as file:
            return bytes(file.read() if size is None else file.read_at(size, offset))

    def commit(self, finished: Path, path: str) -> None:
        if isinstance(self.files, fs.LocalFileSystem):
            finished.replace(path)
        else:
            fs.copy_files(str(finished), self._arrow_path(path), destination_filesystem=self.files)

    def remove(self, path: str) -> None:
        found = self.info(path)
        if found.is_dir:
            self.files.delete_dir(self._arrow_path(path))
        elif found.is_file:
            self.files.delete_file(self._arrow_path(path))

    def read_with_version(self, path: str) -> tuple[bytes, str | None]:
        """A lock file's content, which is its own version. That is None if there is no file."""
        if not self.info(path).is_file:
            return b"", None
        content = self.read(path)
        return content, f"content {content.hex()}"

    def compare_and_swap(self, path: str, version: str | None, content: bytes) -> str | None:
        """As on S3, but pyarrow has no conditional write, so this is Fischer's algorithm.

        Of several that find the same version, the last to write wins: each waits, and looks again.
        """
        if self.read_with_version(path)[1] != version:
            return None
        with self.files.open_output_stream(self._arrow_path(path)) as file:
            file.write(content)
        time.sleep(SECONDS_TO_SETTLE)
        found, now = self.read_with_version(path)
        return now if found == content else None

    def _arrow_path(self, path: str) -> str:
        return (self.top + f"{path}/".removeprefix(self.host)).rstrip("/") or self.top or "/"


def _arrow_info(found: fs.FileInfo) -> Info:
    return Info(found.is_file, found.type == fs.FileType.Directory, found.size, found.mtime_ns)


class DiskStore(ArrowStore):
    def info(self, path: str) -> Info:
        try:
            return _disk_info(_status(path))
        except OSError as error:
            raise RaycapError(f"{path}: cannot be read: {error.strerror}.") from error

    def entries(self, folder: str, recursive: bool) -> dict[str, Info]:
        """Follows links, except those back to a folder above. Warns of what it may not read."""
        if not self.info(folder).is_dir:
            return {}
        real = Path(folder).resolve()
        pending = deque([(folder, {_inode(one.stat()) for one in (real, *real.parents)})])
        times_followed = Counter[tuple[int, int]]()
        found = {}
        while pending:
            current, ancestors = pending.popleft()
            for entry, status in _scan(current, required=current == folder):
                found[entry.path] = info = _disk_info(status)
                if not (recursive and status and info.is_dir) or _inode(status) in ancestors:
                    continue
                if entry.is_symlink():
                    link = _inode(entry.stat(follow_symlinks=False))
                    times_followed[link] += 1
                    if times_followed[link] > _MAX_PATHS_THROUGH_A_LINK:
                        continue
                pending.append((entry.path, ancestors | {_inode(status)}))
        return found

    def open(self, path: str) -> pa.NativeFile:
        try:
            return pa.OSFile(os.fsencode(path))
        except OSError as error:
            if self.info(path).is_dir:  # pyarrow's message would show the path as bytes.
                raise IsADirectoryError(errno.EISDIR, path) from error
            raise


def _scan(folder: str, required: bool) -> list[tuple[os.DirEntry[str], os.stat_result | None]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        if error.errno in _ABSENT:  # Another process has just removed it.
            return []
        if required or not isinstance(error, PermissionError):
            raise RaycapError(f"{folder}: cannot be listed: {error.strerror}.") from error
        _warn_closed(folder)
        return []
    statuses = []
    for entry in entries:
        try:
            statuses.append((entry, _status(entry.path)))
        except PermissionError:
            _warn_closed(entry.path if entry.is_symlink() else folder)
    return statuses


@functools.cache
def _warn_closed(path: str) -> None:
    say(f"Warning: {path} is left out, as there is no permission to read it.")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116  A Path for each of a million files takes seconds.
    except ValueError:  # A null byte, or a character that no name can hold.
        return None
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _disk_info(status: os.stat_result | None) -> Info:
    if status is None:
        return Info()
    is_file, is_dir = stat.S_ISREG(status.st_mode), stat.S_ISDIR(status.st_mode)
    return Info(is_file, is_dir, status.st_size if is_file else None, status.st_mtime_ns)
