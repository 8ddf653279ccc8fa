"""Reading over a network: bounded retries, and a stream that resumes at the byte where it broke."""

import io
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage.store import Info

T = TypeVar("T")
CONNECT_SECONDS, SILENCE_SECONDS = 5, 30
_RETRY_SECONDS, _FIRST_CONTACT_SECONDS = 300.0, 6.0
_LONGEST_PAUSE = 4.0
_SECONDS_BETWEEN_WARNINGS = 20.0
_CHUNK = 1 << 20


class Transient(Exception):
    """A failure that may pass: a dropped connection, a timeout, or a server that is busy."""


class Changed(RaycapError):
    @classmethod
    def at(cls, uri: str) -> "Changed":
        return cls(f"{uri}: changed while it was being read. Run the command again.")


class RemoteStore:
    """The part of a Store that S3 and the web share."""

    root: str
    mend: str  # For a server that does not answer.

    def __init__(self) -> None:
        # A command's first request may have a wrong address, which should fail in seconds. Ray's
        # workers are handed only locations that their driver has reached.
        self._known_to_answer = sys.argv[0].endswith("default_worker.py")
        self._warned_at = 0.0

    def info(self, path: str) -> Info:
        raise NotImplementedError

    def get(self, path: str, offset: int, size: int | None, version: str | None) -> "Body":
        """One attempt at a range. Raises Changed if the file is no longer that `version`."""
        raise NotImplementedError

    def open(self, path: str) -> pa.NativeFile:
        if not (found := self.info(path)).is_file:
            raise FileNotFoundError(path)
        return pa.PythonFile(_File(self, path, found), mode="r")

    def read(
        self, path: str, offset: int = 0, size: int | None = None, version: str | None = None
    ) -> bytes:
        def attempt() -> bytes:
            with self.get(path, offset, size, version) as body:
                return body.read(size)

        return b"" if size == 0 else self.patiently(attempt)

    def patiently(self, attempt: Callable[[], T]) -> T:
        started, pause = time.monotonic(), 0.05
        while True:
            try:
                result = attempt()
            except Transient as error:
                self._wait_or_give_up(error, time.monotonic() - started, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._known_to_answer = True
                return result

    def _wait_or_give_up(self, error: Transient, waited: float, pause: float) -> None:
        limit = _retry_seconds()
        if not self._known_to_answer:
            limit = min(limit, _FIRST_CONTACT_SECONDS)
        if waited >= limit:
            raise RaycapError(
                f"{self.root}: gave up after {waited:.0f} s: {error}. {self.mend}"
            ) from error
        now = time.monotonic()
        if waited > _FIRST_CONTACT_SECONDS and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            say(f"Warning: {self.root}: {error}. Trying for another {limit - waited:.0f} s.")
        # Not the global generator, whose state belongs to the caller.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))


def _retry_seconds() -> float:
    try:
        return float(os.environ.get("RAYCAP_RETRY_SECONDS", _RETRY_SECONDS))
    except ValueError as error:
        raise RaycapError(f"RAYCAP_RETRY_SECONDS: must be a number ({error}).") from None


class Body:
    """A response. It raises Transient rather than end before the `length` that was announced."""

    def __init__(self, stream: Any, length: int | None, breaks: tuple[type[Exception], ...]):
        self.stream, self.left, self.breaks = stream, length, breaks

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, size: int | None) -> bytes:
        """`size` bytes, or all that are left."""
        parts, wanted = [], sys.maxsize if size is None else size
        while wanted and (part := self.read_some(min(wanted, _CHUNK))):
            parts.append(part)
            wanted -= len(part)
        return b"".join(parts)

    def read_some(self, most: int) -> bytes:
        if self.left == 0:
            return b""
        try:
            part = bytes(self.stream.read(most))
        except self.breaks as error:
            raise Transient("the connection broke") from error
        if self.left is not None:
            if not part:
                raise Transient("the connection closed early")
            self.left -= len(part)
        return part

    def close(self) -> None:
        if self.left != 0:  # A finished response has given its connection back for reuse.
            self.stream.close()


class _File(io.RawIOBase):
    """Reading on from the start is one request. Reading elsewhere, as Parquet does, is a range."""

    def __init__(self, store: RemoteStore, path: str, info: Info) -> None:
        self.store, self.path, self.version, self.size = store, path, info.version, info.size or 0
        self.position = 0
        self.body: Body | None = None
        self.chunk, self.chunk_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        end = self.size if size is None or size < 0 else min(self.position + size, self.size)
        parts = []
        while self.position < end:
            parts.append(self._piece(end - self.position))
            self.position += len(parts[-1])
        return b"".join(parts)

    def _piece(self, most: int) -> bytes:
        if self.position == self.chunk_start + len(self.chunk):
            self.chunk, self.chunk_start = self.store.patiently(self._next_chunk), self.position
        if 0 <= (inside := self.position - self.chunk_start) < len(self.chunk):
            return self.chunk[inside : inside + most]
        if piece := self.store.read(self.path, self.position, most, self.version):
            return piece
        raise self._changed()

    def _next_chunk(self) -> bytes:
        self.body = self.body or self.store.get(self.path, self.position, None, self.version)
        try:
            chunk = self.body.read_some(_CHUNK)
        except Transient:
            self._hang_up()
            raise
        if not chunk:
            raise self._changed()
        return chunk

    def _changed(self) -> Changed:
        return Changed.at(f"{self.store.root}/{self.path.partition('/')[2]}")

    def _hang_up(self) -> None:
        if self.body:
            self.body.close()
        self.body = None

    def close(self) -> None:
        self._hang_up()
        super().close()


def byte_range(offset: int, size: int | None) -> str | None:
    if offset == 0 and size is None:
        return None
    return f"bytes={offset}-{'' if size is None else offset + size - 1}"
