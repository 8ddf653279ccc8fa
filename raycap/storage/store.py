"""What raycap needs of a place that keeps files. Paths are URIs without their scheme."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")
MAX_CONCURRENCY = 16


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


def thread_map(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` for small requests, which on an object store are mostly waiting."""
    threads = ThreadPoolExecutor(MAX_CONCURRENCY)
    try:
        return list(threads.map(request, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
