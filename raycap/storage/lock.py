"""A lock on a file. It keeps a second process out, and is taken over when its holder has died."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage.location import Location

if TYPE_CHECKING:
    from raycap.storage.s3 import S3Store

SECONDS_BETWEEN_BEATS = 4.0
SECONDS_TO_TAKE_OVER = 45.0


class Busy(Exception):
    """The text names the holder."""


@contextlib.contextmanager
def locked(file: Location, on_loss: Callable[[], None]) -> Iterator[None]:
    """`on_loss` is called, from another thread, if the lock is taken over from a live holder."""
    if file.uri.startswith("s3://"):
        with _Lease(file.store, file, on_loss):  # type: ignore[arg-type]
            yield
        return
    if not file.exists():
        file.write_bytes(b"")
    if not file.is_local:
        yield
        return
    with Path(file.path).open("ab") as stream:
        try:
            # The system frees it when its holder dies.
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy("another raycap process") from None
        yield


class _Lease:
    """Conditional writes, renewed every few seconds. No two clocks are ever compared."""

    def __init__(self, store: "S3Store", file: Location, on_loss: Callable[[], None]) -> None:
        self.store, self.file, self.on_loss = store, file, on_loss
        self.version: str | None = None
        self.done = threading.Event()
        self.renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> None:
        content, version = self.store.read_with_version(self.file.path)
        if (holder := _parsed(content)) and not _is_known_dead(holder):
            version = self._outwait(holder, version)
        self.version = self.store.swap(self.file.path, version, _beat())
        if not self.version:
            raise Busy("another raycap process")
        self.renewer.start()

    def __exit__(self, *_: object) -> None:
        self.done.set()
        # During an outage the renewer is stuck, and the lease simply runs out.
        self.renewer.join(SECONDS_BETWEEN_BEATS)

    def _outwait(self, holder: dict[str, Any], version: str | None) -> str | None:
        name = f"another raycap process (pid {holder.get('pid')} on {holder.get('host')})"
        say(f"{self.file.parent}: locked by {name}. Waiting to see whether that is alive.")
        deadline = time.monotonic() + SECONDS_TO_TAKE_OVER
        while time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 4)
            content, now = self.store.read_with_version(self.file.path)
            if not content:
                return now
            if now != version:
                raise Busy(name)
        say(f"{self.file.parent}: its holder is silent, so the lock is taken over.")
        return version

    def _renew(self) -> None:
        while True:
            done = self.done.wait(SECONDS_BETWEEN_BEATS)
            # If S3 stays away, the work itself fails and says so.
            with contextlib.suppress(RaycapError):
                content = b"" if done else _beat()
                self.version = self.store.swap(self.file.path, self.version, content)
            if done:
                return
            if not self.version:
                self.on_loss()
                return


def _beat() -> bytes:
    holder = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine()}
    return json.dumps(holder | {"beat": uuid.uuid4().hex}).encode()


def _machine() -> str | None:
    """Processes that agree on this see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _parsed(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}


def _is_known_dead(holder: dict[str, Any]) -> bool:
    if not _machine() or holder.get("machine") != _machine():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
