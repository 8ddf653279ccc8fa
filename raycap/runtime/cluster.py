"""Joining a Ray cluster or starting one, and waiting for its nodes."""

import atexit
import contextlib
import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from raycap.config import ResourceConfig
from raycap.errors import RaycapError
from raycap.memory import release_freed_memory
from raycap.progress import Progress, duration, in_background, say
from raycap.runtime.capacity import TASK_CPUS, Capacity, Pool
from raycap.runtime.compat import worker_logs_folder
from raycap.runtime.gpus import unusable_gpus
from raycap.runtime.interrupts import Interrupter
from raycap.runtime.nodes import cluster_capacity, live_nodes, local_capacity
from raycap.runtime.shared_disk import require_shared
from raycap.runtime.streaming import RETRIES, ActorStep, through_actors, through_tasks
from raycap.storage import Location

_WORKER_ENVIRONMENT = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_TASK = Pool(1, TASK_CPUS, 0, 1)
_SECONDS_BETWEEN_POLLS = 2.0


class Cluster(contextlib.ExitStack):
    """Ray, started when a stage first needs it: a finished run starts none."""

    def __init__(
        self, address: str | None, log: Location, resources: ResourceConfig | None = None
    ) -> None:
        super().__init__()
        self.address = address or os.environ.get("RAY_ADDRESS") or None
        self.log, self.resources = log, resources or ResourceConfig()
        self.interrupter = Interrupter()
        self.worker_memory = 0  # As in Capacity.
        self._capacity: Capacity | None = None
        self._checked = False
        self._folder = Path.cwd()

    @property
    def started(self) -> bool:
        return self._capacity is not None

    @property
    def is_own(self) -> bool:
        return self.address in (None, "local")

    @property
    def one_node(self) -> bool:
        capacity = self.start()
        return len(capacity.nodes) == 1 and not capacity.grows

    @property
    def embedded(self) -> bool:
        """Whether Ray is confined to this machine, be it started here or by the caller."""
        import ray

        return self.one_node and ray.util.get_node_ip_address() in ("127.0.0.1", "::1")

    def __enter__(self) -> Self:
        self.enter_context(self.interrupter)
        return self

    def start(self) -> Capacity:
        self._restore_working_folder()
        if not self._checked:
            self._checked = True
            self.require_shared(self.log.parent)
        return self._connected_capacity()

    def capacity(self) -> Capacity:
        """What `start` would find. It only tries any GPUs, and starts no Ray of our own."""
        import ray

        unstarted = self.is_own and not ray.is_initialized()
        return local_capacity() if unstarted else self._connected_capacity()

    def _connected_capacity(self) -> Capacity:
        if self._capacity is None:
            self._connect()
            self._capacity = self._as_torch_can_use(cluster_capacity())
            if not self.is_own:
                say(f"The cluster has {self._capacity}")
        return replace(self._capacity, worker_memory=self.worker_memory)

    def _as_torch_can_use(self, capacity: Capacity) -> Capacity:
        """All GPUs or none, since Ray could give a worker any of them."""
        if self.resources.gpu is False or not (trouble := unusable_gpus(live_nodes())):
            return capacity
        if self.resources.gpu or capacity.grows:  # Rented GPUs should not idle unseen.
            raise RaycapError(
                f"{trouble}. Install a torch that supports it, or set resources.gpu=false."
            )
        say(f"Note: {trouble}. The work runs on CPUs.")
        return capacity.without_gpus()

    def actors(self, name: str, items: Sequence[Any], *steps: ActorStep) -> Iterator[Any]:
        with self.needing(*(step.pool for step in steps)), self._explaining_crashes(name):
            yield from through_actors(items, *steps, name=name)

    def tasks(
        self, name: str, items: Sequence[Any], work: Callable[[Any], Iterable[Any]]
    ) -> Iterator[Any]:
        """Tasks reserve so little that all may land on one node, so only a node's worth run."""
        concurrency = self.start().cpus_per_node
        with self.needing(_TASK), self._explaining_crashes(name):
            yield from through_tasks(items, work, concurrency, name)

    def map(self, name: str, work: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """One result for each item, in order, with progress."""
        with Progress(name, len(items), "files") as progress:
            for result in self.tasks(name, items, lambda item: [work(item)]):
                progress.advance()
                yield result

    @contextlib.contextmanager
    def needing(self, *pools: Pool, least: int = 1) -> Iterator[None]:
        """Without nodes for `least` workers, Ray would wait without a word, and for good."""
        if self.worker_memory:  # The driver has loaded the model too, and workers need the room.
            gc.collect()
            release_freed_memory()
        try:
            with in_background(self._watch, pools, least):
                yield
        finally:
            self._restore_working_folder()

    def require_shared(self, *places: Location) -> None:
        """Refuse local paths that another node of the cluster cannot see."""
        if local := [place for place in places if place.is_local and not self.one_node]:
            with self.needing(_TASK):
                require_shared(local)

    @contextlib.contextmanager
    def _explaining_crashes(self, name: str) -> Iterator[None]:
        from ray import exceptions

        deaths = exceptions.RayActorError, exceptions.WorkerCrashedError
        try:
            yield
        except (*deaths, exceptions.OutOfMemoryError) as error:
            raise RaycapError(
                f"{name}: one piece of work ended its process {RETRIES + 1} times, most likely for "
                f"lack of memory. The details are in {self.log}. The same command resumes."
            ) from error

    def _watch(self, pools: Sequence[Pool], least: int, done: threading.Event) -> None:
        since: float | None = None
        limit = self.resources.wait_seconds
        while not done.wait(_SECONDS_BETWEEN_POLLS):
            self._restore_working_folder()
            missing = next(filter(None, (_shortage(pool, least) for pool in pools)), None)
            if missing and since is None:
                since = time.monotonic()
                say(f"Waiting for {missing}")
            elif since and not missing:
                say(f"The wait took {duration(time.monotonic() - since)}")
                since = None
            elif since and time.monotonic() - since > limit:
                cause = f"Waited {duration(limit)} in vain for {missing}"
                fix = "See why with `ray status`, or raise resources.wait_seconds"
                self.interrupter.stop(RaycapError(f"{cause}. {fix}. The same command resumes."))

    def _restore_working_folder(self) -> None:
        """Each new node that shares this machine replaces the job's folder, which is our cwd."""
        try:
            Path.cwd()
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self._folder)

    def _connect(self) -> None:
        import ray

        from raycap.runtime.embedded import embedded_ray
        from raycap.runtime.forking import modules_of_workers
        from raycap.runtime.logs import logs_to

        self.enter_context(logs_to(self.log))
        if ray.is_initialized():
            return
        if self.is_own:
            say(f"Starting Ray on this machine. Its log is {self.log}")
            self.enter_context(embedded_ray(_WORKER_ENVIRONMENT, preload=modules_of_workers()))
        else:
            say(f"Joining Ray at {self.address}. Its log is {self.log}")
            try:
                ray.init(self.address, log_to_driver=False, configure_logging=False)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise RaycapError(f"{self.address}: cannot join Ray there: {error}") from error
            self.callback(ray.shutdown)
        self.interrupter.catch_sigterm()
        if folder := worker_logs_folder():
            logging.getLogger("ray").info("Workers' logs are in %s", folder)


def keep_ray_running() -> None:
    """For a Dataset, which outlives the call that made it. Ray would start itself, less quietly."""
    import ray

    from raycap.runtime.embedded import embedded_ray

    if not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        stack = contextlib.ExitStack()
        stack.enter_context(embedded_ray({"HF_HUB_DISABLE_TELEMETRY": "1"}, shows_output=True))
        atexit.register(stack.close)


def _shortage(pool: Pool, least: int) -> str | None:
    kind, each = ("GPU", pool.gpus) if pool.gpus else ("CPU", pool.cpus)
    if sum(node["Resources"].get(kind, 0) // each for node in live_nodes()) >= least:
        return None
    return f"a node with a {kind}" if least == 1 else f"nodes for {least} {kind} workers"
