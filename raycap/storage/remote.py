"""Reading over a network: bounded retries, and a stream that resumes at the byte where it broke.

Written by hand, because each stock reader fails some of the tests in tests/storage:

- fsspec 2026.9 and smart_open 10 fail on a cut response, and on a web server without ranges.
- The retries of urllib3 and botocore end once the body has begun.
- HfFileSystem.open (hub 2.8) and obstore 0.12 miss that a file changed during a broken read.
- obstore also needs ranges, ignores Ctrl-C and the wait that a server names, and does not resume
  a stream that is older than its retry time.
"""

import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa
from fsspec.spec import AbstractBufferedFile

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage.store import Info

T = TypeVar("T")
CONNECT_TIMEOUT = 5
READ_TIMEOUT = 30
_RETRY_SECONDS = 300.0
_FIRST_CONTACT_SECONDS = 6.0
_MAX_BACKOFF_SECONDS = 4.0
_SECONDS_BETWEEN_WARNINGS = 20.0
_MAX_REQUESTED_WAITS = 10
_CHUNK = 1 << 20


class TransientError(Exception):
    """A failure that is worth a retry: a dropped connection, a timeout, or a busy server."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after  # Seconds, if the server asks for a wait.


class RemoteStore:
    """The part of a Store that S3 and the web share."""

    hint: str  # What to do about a server that does not answer.

    def __init__(self, root: str) -> None:
        self.root = root
        self.chunk_size = _CHUNK
        # A command's first request may have a wrong address, which should fail in seconds. Ray's
        # workers are handed only locations that their driver has reached.
        self._known_to_answer = _is_ray_worker()
        self._warned_at = 0.0

    def info(self, path: str) -> Info:
        raise NotImplementedError

    def get(self, path: str, offset: int, size: int | None, version: str | None) -> Iterator[bytes]:
        """One attempt at a range, in chunks. It fails if the file is no longer that `version`."""
        raise NotImplementedError

    def uri(self, path: str) -> str:
        return f"{self.root.partition('://')[0]}://{path}"

    def changed_error(self, path: str) -> RaycapError:
        cause = "changed while it was being read. Run the command again."
        return RaycapError(f"{self.uri(path)}: {cause}")

    def open(self, path: str) -> pa.NativeFile:
        found = self.info(path)
        if not found.is_file:
            raise FileNotFoundError(path)
        return pa.PythonFile(_ResumingFile(self, path, found), mode="r")

    def read(
        self, path: str, offset: int = 0, size: int | None = None, version: str | None = None
    ) -> bytes:
        if size == 0:
            return b""
        return self.with_retries(lambda: b"".join(self.get(path, offset, size, version)))

    def with_retries(self, attempt: Callable[[], T]) -> T:
        started = time.monotonic()
        backoff = 0.05
        requested_waits = 0
        while True:
            try:
                result = attempt()
            except TransientError as error:
                if error.retry_after and requested_waits < _MAX_REQUESTED_WAITS:
                    requested_waits += 1
                    self._warn(f"{error}. Waiting {error.retry_after:.0f} s, as it asks.")
                    time.sleep(error.retry_after)
                    started = time.monotonic()
                    continue
                self._warn_or_give_up(error, time.monotonic() - started)
                # Not the global generator, whose state belongs to the caller.
                time.sleep(backoff * random.SystemRandom().uniform(0.5, 1))
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            else:
                self._known_to_answer = True
                return result

    def _warn_or_give_up(self, error: TransientError, waited: float) -> None:
        try:
            limit = float(os.environ.get("RAYCAP_RETRY_SECONDS", _RETRY_SECONDS))
        except ValueError as invalid:
            raise RaycapError(f"RAYCAP_RETRY_SECONDS: must be a number ({invalid}).") from None
        if not self._known_to_answer:
            limit = min(limit, _FIRST_CONTACT_SECONDS)
        if waited >= limit:
            raise RaycapError(
                f"{self.root}: gave up after {waited:.0f} s: {error}. {self.hint}"
            ) from error
        if waited > _FIRST_CONTACT_SECONDS:
            self._warn(f"{error}. Trying for another {limit - waited:.0f} s.")

    def _warn(self, message: str) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            say(f"Warning: {self.root}: {message}")


def _is_ray_worker() -> bool:
    ray = sys.modules.get("ray")  # A worker has imported it, and no other process should have to.
    if not (ray and ray.is_initialized()):
        return False
    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


class _ResumingFile(AbstractBufferedFile):
    """Reading on from the start is one request. Reading elsewhere, as Parquet does, is a range."""

    def __init__(self, store: RemoteStore, path: str, info: Info) -> None:
        super().__init__(None, path, cache_type="none", size=info.size)
        self.store, self.version = store, info.version
        self.stream: Iterator[bytes] | None = None
        self.chunk, self.chunk_start = b"", 0

    def _fetch_range(self, start: int, end: int) -> bytes:
        parts = []
        end = min(end, self.size)
        while start < end:
            part = self._read_some(start, end - start)
            if not part:
                raise self.store.changed_error(self.path)
            parts.append(part)
            start += len(part)
        return b"".join(parts)

    def _read_some(self, start: int, size: int) -> bytes:
        if start == self.chunk_start + len(self.chunk):
            self.chunk = self.store.with_retries(lambda: self._next_chunk(start))
            self.chunk_start = start
        inside = start - self.chunk_start
        if 0 <= inside < len(self.chunk):
            return self.chunk[inside : inside + size]
        return self.store.read(self.path, start, size, self.version)

    def _next_chunk(self, start: int) -> bytes:
        self.stream = self.stream or self.store.get(self.path, start, None, self.version)
        try:
            return next(self.stream, b"")
        except TransientError:
            self.stream = None
            raise

    def close(self) -> None:
        self.stream = None  # Dropping the generator closes its response.
        super().close()


def byte_range(offset: int, size: int | None) -> str | None:
    if offset == 0 and size is None:
        return None
    return f"bytes={offset}-{'' if size is None else offset + size - 1}"
