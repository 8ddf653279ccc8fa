"""Python objects streamed through Ray Data, one to a block, so that each is a unit of retry."""

import gc
import inspect
import pickle
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from raycap.data.image_decoders import ImageDecoders
from raycap.errors import RaycapError
from raycap.runtime import internals
from raycap.runtime.nodes import on_node
from raycap.runtime.pools import TASK_CPUS, Pool

# Ray Data would read ahead until the object store is full.
_READ_AHEAD_BYTES = 256 << 20
RETRIES = 10  # Of an item that kills its process.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@dataclass(frozen=True)
class ActorStep:
    """A step for a pool of actors. Each calls `build` once, and the result on each item."""

    build: Callable[[], Callable[[Any], Any]]
    pool: Pool
    at_once: int = 1  # Items that an actor works on, each in a thread.


def through_actors(items: Sequence[Any], *steps: ActorStep, name: str) -> Iterator[Any]:
    """Each item after all the steps, in the order in which they finish."""
    from ray.data import ActorPoolStrategy

    dataset = _dataset(items)
    for step in steps:
        # Ray's dashboard shows the class's name.
        title = getattr(step.build, "func", step.build).__name__
        compute = ActorPoolStrategy(
            size=step.pool.size,
            max_tasks_in_flight_per_actor=step.at_once,
            max_concurrent_calls_per_actor=step.at_once,
            enable_true_multi_threading=step.at_once > 1,
        )
        dataset = _map(
            dataset,
            type(title, (_Actor,), {}),
            fn_constructor_args=(step.build,),
            compute=compute,
            batch_size=1,  # A block has one row. With GPUs, Ray refuses to go without a size.
            num_cpus=step.pool.cpus,
            num_gpus=step.pool.gpus,
        )
    return _results(dataset, name)


def through_tasks(
    items: Sequence[Any],
    work: Callable[[Any], Iterable[Any]],
    concurrency: int,
    name: str,
    nearby: bool = False,
    read_ahead_bytes: int = _READ_AHEAD_BYTES,
) -> Iterator[Any]:
    """Everything that `work` yields for each item, in order.

    `nearby` tasks are part of the caller's own work: they run on its node, and reserve nothing.
    An Arrow table travels as it is, without pickling, and a large one may arrive in pieces.
    """
    from ray.data import ExecutionResources, TaskPoolStrategy

    dataset = _dataset(items)
    options = dataset.context.execution_options
    options.preserve_order = True
    options.resource_limits = ExecutionResources.for_limits(object_store_memory=read_ahead_bytes)
    dataset = _map(
        dataset,
        _apply,
        fn_args=(work,),
        compute=TaskPoolStrategy(size=concurrency),
        num_cpus=0 if nearby else TASK_CPUS,
        label_selector=on_node() if nearby else None,
    )
    return _results(dataset, name)


def over_batches(dataset: Any, work: Callable[[dict[str, Any]], Any], name: str) -> Iterator[Any]:
    """The result of `work` for each block of a user's Dataset, which it gets as numpy columns."""

    def check(batch: dict[str, Any]) -> pa.Table:
        try:
            return _pack(work(batch))
        except RaycapError as error:
            return _pack(error)

    return _results(_map(dataset, check, batch_format="numpy"), name)


def image_decoders(pool: Pool, side: int) -> ImageDecoders:
    """What decodes for one of the pool's actors: tasks on any node, or else its own threads.

    The tasks are no step of the Dataset, which cannot send all the pieces of a shard to one actor.
    """
    if tasks := pool.image_decoders:
        return ImageDecoders(tasks.size, side, partial(_as_task, cpus=tasks.cpus))
    return ImageDecoders(pool.threads, side)


def _as_task(work: Callable[..., Any], cpus: float) -> Callable[..., Any]:
    """`work`, but each call runs in a task and waits for it."""
    import ray

    # Tasks that reserve less than they use would crowd onto one node.
    strategy: Any = "SPREAD" if cpus < 1 else "DEFAULT"
    task: Any = ray.remote(num_cpus=cpus, max_retries=RETRIES, scheduling_strategy=strategy)(work)
    return lambda *arguments: ray.get(task.remote(*arguments))


def start_services_here() -> None:
    """Ray Data's own actors stay for good on the node of the first Dataset, and keep it up."""
    list(_results(_dataset([None]), "start"))


class _Actor:
    def __init__(self, build: Callable[[], Callable[[Any], Any]]) -> None:
        self.build, self.building = build, threading.Lock()
        self.work: Callable[[Any], Any] | None = None

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        yield from _apply(table, self._process)

    def _process(self, item: Any) -> list[Any]:
        # Built here, where a user's mistake can travel back as a result.
        with self.building:
            self.work = self.work or self.build()
        return [self.work(item)]


def _apply(table: pa.Table, work: Callable[[Any], Iterable[Any]]) -> Iterator[pa.Table]:
    # Rows are many small lists with no cycles, among which the collector would search in vain.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        for item in _unpack(table):
            # One by one, so that Ray Data can bound its blocks and hold the task back.
            yield from map(_pack, work(item))
    except RaycapError as error:  # Raised, it would reach the user inside Ray's tracebacks.
        yield _pack(error)


def _pack(item: Any) -> pa.Table:
    if isinstance(item, pa.Table):
        return item
    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})


def _unpack(table: pa.Table) -> Iterator[Any]:
    if table.column_names != ["item"]:
        yield table
        return
    for cell in table["item"]:
        item = pickle.loads(cell.as_buffer())
        if isinstance(item, RaycapError):
            raise item
        yield item


def _dataset(items: Sequence[Any]) -> Any:
    import ray.data

    # from_arrow would run a task that needs a whole free CPU, and hang where there is none.
    dataset = ray.data.from_blocks(list(map(_pack, items)))
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    internals.throttle_scheduler(dataset)
    return dataset


def _map(dataset: Any, work: Any, **options: Any) -> Any:
    """`map_batches` on whole blocks, which gives up on a block after RETRIES crashes."""
    limit = "max_task_retries" if isinstance(work, type) else "max_retries"
    # Ray has announced the end of the only way to set this limit. Without it, Ray tries for good.
    if {limit, "ray_remote_args"} & inspect.signature(dataset.map_batches).parameters.keys():
        options[limit] = RETRIES
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        defaults = {"batch_size": None, "batch_format": "pyarrow"}
        return dataset.map_batches(work, **defaults | options)


def _results(dataset: Any, name: str) -> Iterator[Any]:
    dataset.set_name(name)
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from _unpack(table)
