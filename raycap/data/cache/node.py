"""A bounded cache on a node's disk, which the workers and readers of one training share.

Every epoch reads everything once, so evicting the least recently used entry would never hit.
Instead what comes first is kept until training ends. What comes after the cache has filled passes
through a small queue, which holds it while the tasks of neighbouring steps read it.

The cache only saves time: where the disk is full or closed, each entry is made again when needed.
"""

import contextlib
import fcntl
import math
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage import Location, fingerprint

_PREFIX = "raycap-node-cache-"
_SECONDS_TO_HOLD = 10  # A younger folder may be one whose worker is about to hold it.
_PAGE_BYTES = 4096
_SHARE_OF_FREE_DISK = 0.9
# Shares of the cache's size. Copies leave room for token ids, which are small and slow to make.
_KEPT_COPIES, _KEPT, _PASSING = 0.85, 0.9, 0.1


@dataclass(frozen=True)
class NodeCache:
    """It holds only a name, so it travels between nodes. Without a name, it keeps nothing."""

    name: str = ""

    @classmethod
    def new(cls) -> Self:
        return cls(uuid.uuid4().hex)

    @property
    def folder(self) -> Path:
        # /tmp is often in memory.
        return Path(os.environ.get("RAYCAP_NODE_CACHE") or "/var/tmp", _PREFIX + self.name)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Create the cache on this node, and delete those that killed runs have left there."""
        _size_limit()
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                if self.folder.lstat().st_uid != os.getuid():
                    raise RaycapError(f"{self.folder}: belongs to another user. Run again.")
                stack.enter_context(_locked(self.folder / "held", fcntl.LOCK_SH))
                _remove_abandoned(self.folder.parent)
                for part in ("kept", "passing", "locks"):
                    (self.folder / part).mkdir(exist_ok=True)
            except OSError as error:
                say(
                    f"Warning: {self.folder.parent} cannot be written ({error.strerror}), so each "
                    "epoch fetches and tokenises again. Set RAYCAP_NODE_CACHE to another folder."
                )
            yield

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def get(self, key: str, make: Callable[[], bytes], share: float = _KEPT) -> memoryview:
        """The entry's bytes. Of the processes that miss it at once, only one calls `make`."""
        if (found := self.find(key)) is None:
            with self.locked(key):
                if (found := self.find(key)) is None:
                    self.put(key, content := make(), share)
                    return memoryview(content)
        return found

    def span(self, file: Location, offset: int, size: int) -> memoryview:
        """Those bytes of a file that never changes. A local file is mapped, and not copied."""
        if not file.is_local:
            key = f"{file} {offset} {size}"
            return self.get(key, lambda: file.read_range(offset, size), _KEPT_COPIES)
        with file.open() as opened:
            if opened.size() < offset + size:
                raise RaycapError(f"{file}: has changed since it was prepared: it is shorter.")
            return _mapped(opened.fileno(), offset, size)

    def find(self, key: str) -> memoryview | None:
        for part in ("kept", "passing") if self.name else ():
            path = self.folder / part / fingerprint(key)
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                return _mapped(file.fileno(), 0, os.fstat(file.fileno()).st_size)
        return None

    def put(self, key: str, content: bytes, share: float = _KEPT_COPIES) -> bool:
        """Store an entry, whole or not at all, if there is room. The caller holds a lock."""
        partial = None
        try:
            partial = self._reserve(fingerprint(key), len(content), share) if self.name else None
            if partial:
                with partial.open("r+b") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())  # A node that lost power may join the run again.
                partial.replace(partial.with_suffix(""))
        except OSError:
            if partial:
                partial.unlink(missing_ok=True)
            return False
        return partial is not None

    @contextlib.contextmanager
    def locked(self, key: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.name:
                with contextlib.suppress(OSError):
                    stack.enter_context(_locked(self.folder / "locks" / fingerprint(key)))
            yield

    def _reserve(self, name: str, size: int, share: float) -> Path | None:
        """A file of that size to fill, or None if there is no room."""
        # The ledger's length counts the pages that are kept, so no kill can leave it half written.
        with _locked(self.folder / "ledger") as ledger:
            kept = os.fstat(ledger).st_size * _PAGE_BYTES
            free = shutil.disk_usage(self.folder).free
            limit = min(_size_limit(), _SHARE_OF_FREE_DISK * (kept + free))
            if kept + size <= share * limit:
                os.ftruncate(ledger, math.ceil((kept + size) / _PAGE_BYTES))
                part = "kept"
            elif size <= _PASSING * limit:
                _evict(self.folder / "passing", down_to=_PASSING * limit - size)
                part = "passing"
            else:
                return None
            partial = self.folder / part / f"{name}.partial"
            with partial.open("wb") as file:
                file.truncate(size)
            return partial


NO_CACHE = NodeCache()


def _size_limit() -> float:
    text = os.environ.get("RAYCAP_NODE_CACHE_GB")
    try:
        return int(float(text) * 1e9) if text else math.inf
    except (ValueError, OverflowError):
        raise RaycapError(f"RAYCAP_NODE_CACHE_GB: {text!r} is not a number, such as 200.") from None


def _evict(folder: Path, down_to: float) -> None:
    """Delete the oldest files. A process that has mapped one can still read it."""
    files = []
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been completed, and renamed.
            files.append((file.stat(), file))
    total = 0
    for stat, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
        total += stat.st_size
        if total > down_to:
            file.unlink(missing_ok=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # A worker holds it.
            stat = folder.lstat()
            if stat.st_uid == os.getuid() and time.time() - stat.st_mtime > _SECONDS_TO_HOLD:
                with _locked(folder / "held", fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Yields the file's descriptor. The kernel releases the lock of a process that is killed."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


def _mapped(descriptor: int, offset: int, size: int) -> memoryview:
    if not size:
        return memoryview(b"")
    before = offset % mmap.ALLOCATIONGRANULARITY
    mapped = mmap.mmap(descriptor, before + size, access=mmap.ACCESS_READ, offset=offset - before)
    mapped.madvise(mmap.MADV_WILLNEED)  # The disk reads in sequence what is then used shuffled.
    return memoryview(mapped)[before:]
