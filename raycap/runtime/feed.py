"""The training feed on Ray: readers beside each worker, and a cache on each node's disk."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raycap.data.cache import NodeCache
from raycap.data.loader import ReadTask
from raycap.data.loader.reading import TASK_BYTES, TableReader
from raycap.runtime.nodes import live_nodes, on_node
from raycap.runtime.streaming import through_tasks

_SECONDS_TO_CLEAN_UP = 30
# Ray Data starts a task only if its budget has room for the output, besides what waits to be used.
_TABLES_A_READER = 3


def tables_nearby(
    tasks: list[ReadTask], read: TableReader, readers: int, name: str
) -> Iterator[pa.Table]:
    """The tasks' tables, in order, from readers that share the worker's node and its cache."""
    table_bytes = max(TASK_BYTES, len(tasks[0].slots) * read.image_bytes)
    readers = min(readers, len(tasks))
    budget = _TABLES_A_READER * (readers + 1) * table_bytes
    return through_tasks(tasks, read, readers, name, nearby=True, read_ahead_bytes=budget)


@contextlib.contextmanager
def node_cache() -> Iterator[NodeCache]:
    """A cache for workers to hold. It outlasts their restarts, and then leaves every node."""
    import ray

    cache = NodeCache.new()
    try:
        yield cache
    finally:
        cache.remove()
        remove: Any = ray.remote(num_cpus=0)(NodeCache.remove)
        others = [on_node(node) for node in live_nodes() if on_node(node) != on_node()]
        removals = [remove.options(label_selector=node).remote(cache) for node in others]
        if removals:  # A node that is lost meanwhile would be waited for without end.
            ray.wait(removals, num_returns=len(removals), timeout=_SECONDS_TO_CLEAN_UP)
