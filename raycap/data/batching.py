"""Batches of image files, bounded in bytes too: 256 photos of 8 MiB would take 2 GB."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from raycap.data.samples import Problem, Sample

T = TypeVar("T")
Item = TypeVar("Item", bound=Sample | Problem)
MAX_BATCH_BYTES = 64 << 20


def take_batch(
    items: Iterator[T], count: int, size_of: Callable[[T], int], most_bytes: int | None = None
) -> list[T]:
    """The next `count` items, or fewer once they reach `most_bytes`, or else MAX_BATCH_BYTES."""
    batch, size = [], 0
    for item in itertools.islice(items, count):
        batch.append(item)
        size += size_of(item)
        if size >= (most_bytes or MAX_BATCH_BYTES):
            break
    return batch


def bounded_batches(
    items: Iterable[T], count: int, size_of: Callable[[T], int], most_bytes: int | None = None
) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := take_batch(remaining, count, size_of, most_bytes):
        yield batch


def read_ahead(batches: Iterator[T]) -> Iterator[T]:
    """A thread makes the next batch while the caller works on this one."""
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(next, batches, None)
        while (ready := future.result()) is not None:
            future = thread.submit(next, batches, None)
            yield ready


def sample_batches(items: Iterable[Item], count: int) -> Iterator[list[Item]]:
    return bounded_batches(items, count, lambda x: len(x.image) if isinstance(x, Sample) else 0)
