"""Locks that end with their holder, and cache entries that one process fills while others wait.

A lock is filelock's on a disk, and elsewhere a lease. Atomic writes alone would not do for a shared
cache: the work would be done twice, an entry of several files could get some from each run, and
on S3 a reader fails when its file is written again.
"""

import contextlib
import functools
import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Protocol, cast

import filelock
import platformdirs
import psutil

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage.location import Location, explain_full_disk

HEARTBEAT_SECONDS = 4.0
LEASE_SECONDS = 45.0


class Busy(Exception):
    """Another process holds the lock. The message names it."""


class _Versioned(Protocol):
    """A store that can hold a lease."""

    def read_with_version(self, path: str) -> tuple[bytes, str | None]: ...

    def compare_and_swap(self, path: str, version: str | None, content: bytes) -> str | None: ...


def locked(
    file: Location, on_loss: Callable[[], None], on_wait: Callable[[], None] | None = None
) -> contextlib.AbstractContextManager[Any]:
    """Hold the lock `file`. If another process has it, raise Busy, or call `on_wait` and wait.

    `on_loss` is called, from another thread, if the lock is taken over while this process lives.
    """
    if not file.is_local:
        return _lease(file, on_loss, on_wait)
    lock = filelock.FileLock(file.path, preserve_lock_file=True)
    try:
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(blocking=False)
        if not on_wait:
            raise Busy("another raycap process")
        on_wait()
        return lock.acquire()
    except OSError as error:
        explain_full_disk(error, file, file.parent)
        raise RaycapError(f"{file}: cannot be written: {error.strerror}.") from error


def cache_lock(cache: Location, entry: str, what: str) -> contextlib.AbstractContextManager[object]:
    """Wait until no other process works on `entry`. Look for what is missing only after that."""

    @functools.cache
    def say_once() -> None:
        say(f"Waiting for another raycap process, which is caching {what} in {cache}")

    # A holder that was taken for dead goes on: it writes whole files, and deletes none.
    return locked(cache / "locks" / f"{entry}.lock", on_loss=lambda: None, on_wait=say_once)


def missing_files(files: Collection[Location]) -> set[Location]:
    """Those of `files` that do not exist. It takes a listing a folder, and not a request a file."""
    folders = {file.parent for file in files}
    return set(files).difference(*(folder.children() for folder in folders))


def fill_missing(
    cache: Location,
    entry: str,
    what: str,
    files: Collection[Location],
    write: Callable[[set[Location]], object],
) -> None:
    """Call `write` with the missing `files`, if any are left once `entry` is ours to work on."""
    if missing_files(files):
        with cache_lock(cache, entry, what):
            if missing := missing_files(files):
                write(missing)


def fill_once(cache: Location, marker: Location, what: str, write: Callable[[], object]) -> None:
    """Unless `marker` exists, call `write`, which fills the marker's folder and writes it last."""
    entry = marker.parent.relative_to(cache).replace("/", "-")
    fill_missing(cache, entry, what, [marker], lambda _: write())


def cached_folder(key: str, write: Callable[[Path], None]) -> Path:
    """A folder in the user's cache on this machine, which `write` fills if it is absent."""
    root = os.environ.get("RAYCAP_MODELS") or platformdirs.user_cache_path("raycap") / "models"
    folder = Path(root).expanduser().absolute() / key
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not folder.exists():
                staging = folder.with_suffix(".partial")
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                write(staging)
                staging.rename(folder)
    return folder


def local_copy(folder: Location, key: str) -> Path:
    """As `Location.local_folder`, but the copy is kept. `key` must change when `folder` does."""
    if folder.is_local:
        return Path(folder.path)
    return cached_folder(key, lambda copy: folder.copy_folder(Location.of(copy)))


@contextlib.contextmanager
def _lease(
    file: Location, on_loss: Callable[[], None], on_wait: Callable[[], None] | None
) -> Iterator[None]:
    """Conditional writes, renewed every few seconds. No two clocks are ever compared."""
    store = cast(_Versioned, file.store)
    done = threading.Event()

    def renew(version: str | None) -> None:
        # If the storage stays away, the work itself fails and says so.
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(RaycapError, OSError):
                version = store.compare_and_swap(file.path, version, _heartbeat())
            if not version:
                on_loss()
                return
        with contextlib.suppress(RaycapError, OSError):
            store.compare_and_swap(file.path, version, b"")

    while True:
        free = _wait_until_free(store, file, on_wait)
        if acquired := store.compare_and_swap(file.path, free, _heartbeat()):
            break
        if not on_wait:
            raise Busy("another raycap process")
    renewer = threading.Thread(target=renew, args=(acquired,), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        # During an outage the renewer is stuck, and the lease simply runs out.
        renewer.join(HEARTBEAT_SECONDS)


def _wait_until_free(
    store: _Versioned, file: Location, on_wait: Callable[[], None] | None
) -> str | None:
    """The version of the lock to overwrite. Without `on_wait`, a heartbeat raises Busy."""
    content, version = store.read_with_version(file.path)
    try:
        holder = dict(json.loads(content))
    except (ValueError, TypeError):  # Absent, released or damaged.
        return version
    if not holder or _is_known_dead(holder):
        return version
    name = f"another raycap process (pid {holder.get('pid')} on {holder.get('host')})"
    if on_wait:
        on_wait()
    else:
        say(f"{file.parent}: locked by {name}. Waiting to see whether that is alive.")
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 4)
        content, latest = store.read_with_version(file.path)
        if not content:
            return latest
        if latest != version:
            if not on_wait:
                raise Busy(name)
            version = latest
            deadline = time.monotonic() + LEASE_SECONDS
    say(f"{file.parent}: its holder is silent, so the lock is taken over.")
    return version


def _heartbeat() -> bytes:
    holder = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine()}
    return json.dumps(holder | {"beat": uuid.uuid4().hex}).encode()


def _machine() -> str | None:
    """A name for this boot and PID namespace. Processes that share it see the same ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _is_known_dead(holder: dict[str, Any]) -> bool:
    if not _machine() or holder.get("machine") != _machine():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
