"""A command's hold on Ray: joining or starting it, waiting for nodes, its log, and interrupts."""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from raycap.config import ResourceConfig
from raycap.errors import RaycapError
from raycap.machine import release_freed_memory
from raycap.progress import Progress, duration, in_background, say
from raycap.runtime import nodes
from raycap.runtime.embedded import READ_ON_IMPORT, embedded_ray, environment
from raycap.runtime.internals.fork_server import modules_of_workers
from raycap.runtime.pools import TASK_CPUS, Capacity, Pool
from raycap.runtime.streaming import RETRIES, ActorStep, through_actors, through_tasks
from raycap.storage import Location

_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune", "py.warnings")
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
        """Whether there is no cluster to join."""
        return self.address in (None, "local")

    @property
    def one_node(self) -> bool:
        return self.start().is_one_node

    def __enter__(self) -> Self:
        self.enter_context(self.interrupter)
        if self.is_own:  # From now on, since a stage may import Ray before it needs it to run.
            self.enter_context(environment(READ_ON_IMPORT))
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

        if self.is_own and not ray.is_initialized():
            return nodes.local_capacity()
        return self._connected_capacity()

    def _connected_capacity(self) -> Capacity:
        if self._capacity is None:
            self._connect()
            self._capacity = self._without_unusable_gpus(nodes.cluster_capacity())
            if not self.is_own:
                say(f"The cluster has {self._capacity}")
        return replace(self._capacity, worker_memory=self.worker_memory)

    def _without_unusable_gpus(self, capacity: Capacity) -> Capacity:
        """All GPUs or none, since Ray could give a worker any of them."""
        trouble = None if self.resources.gpu is False else nodes.unusable_gpus()
        if not trouble:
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
        local = [place for place in places if place.is_local]
        if local and not self.one_node:
            with self.needing(_TASK):
                nodes.require_shared(local)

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
            missing = _shortage(pools, least)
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

        self.enter_context(_logs_to(self.log))
        if ray.is_initialized():
            return
        if self.is_own:
            say(f"Starting Ray on this machine. Its log is {self.log}")
            self.enter_context(embedded_ray(_WORKER_ENVIRONMENT, preload=modules_of_workers()))
        else:
            say(f"Joining Ray at {self.address}. Its log is {self.log}")
            try:
                ray.init(self.address, log_to_driver=False)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise RaycapError(f"{self.address}: cannot join Ray there: {error}") from error
            self.callback(ray.shutdown)
        self.interrupter.catch_sigterm()
        context = ray.get_runtime_context()
        folder = Path(context.get_temp_dir(), context.get_session_name(), "logs")
        logging.getLogger("ray").info("Workers' logs are in %s", folder)


def keep_ray_running() -> None:
    """For a Dataset, which outlives the call that made it. Ray would start itself, less quietly."""
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
        return
    with environment(READ_ON_IMPORT):
        import ray
    if not ray.is_initialized():
        stack = contextlib.ExitStack()
        stack.enter_context(embedded_ray({"HF_HUB_DISABLE_TELEMETRY": "1"}, shows_output=True))
        atexit.register(stack.close)


def _shortage(pools: Sequence[Pool], least: int) -> str | None:
    """What the cluster lacks for `least` workers of each pool."""
    for pool in pools:
        kind, each = ("GPU", pool.gpus) if pool.gpus else ("CPU", pool.cpus)
        if sum(node["Resources"].get(kind, 0) // each for node in nodes.live_nodes()) < least:
            return f"a node with a {kind}" if least == 1 else f"nodes for {least} {kind} workers"
    return None


class Interrupter:
    """Lets another thread end the one that entered it, as Ctrl-C would, but with a cause.

    The main thread gets a signal, which also ends Ray's blocking calls. Any other thread notices
    only when it next runs Python code, so it must poll.
    """

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self._earlier_handlers: dict[int, Any] = {}
        self._thread: int | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Not SIGINT, which a shell's background jobs ignore.
            self._earlier_handlers[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, self._interrupt)
            self._earlier_handlers[signal.SIGTERM] = signal.getsignal(signal.SIGTERM)
        self._thread = threading.get_ident()
        return self

    def __exit__(self, *_: object) -> None:
        # An interrupt that comes this late must not reach the caller in place of its cause.
        with contextlib.suppress(KeyboardInterrupt), self._lock:
            self._thread = None
        self._thread = None
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)
        if self.cause:
            raise self.cause from None

    def stop(self, cause: RaycapError) -> None:
        with self._lock:
            if self._thread is None or self.cause:
                return
            self.cause = cause
            if self._earlier_handlers:
                signal.pthread_kill(self._thread, signal.SIGUSR2)
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread), ctypes.py_object(KeyboardInterrupt)
                )

    def catch_sigterm(self) -> None:
        """Call it after Ray starts, whose own handler aborts three seconds into the clean-up."""
        if self._earlier_handlers:
            signal.signal(signal.SIGTERM, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        self.cause = self.cause or SystemExit(128 + number)
        raise KeyboardInterrupt  # The one exception that Ray's blocking calls pass on.


@contextlib.contextmanager
def _logs_to(target: Location) -> Iterator[None]:
    """Sends Ray's log lines and Python's warnings to a file, away from the user's terminal."""
    # These install their handlers on import, which must come before we replace them.
    import ray.data
    import ray.train
    import ray.tune  # noqa: F401

    with _appending(target) as file, contextlib.redirect_stdout(file), _native_errors_to(file):
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]
        handler.setLevel(logging.INFO)
        loggers = [logging.getLogger(name) for name in _LOGGERS]
        before = [(logger, logger.handlers, logger.level) for logger in loggers]
        for logger in loggers:
            logger.handlers = [handler]
        logging.getLogger("ray").setLevel(logging.INFO)
        logging.captureWarnings(True)
        try:
            yield
        finally:
            logging.captureWarnings(False)
            for logger, handlers, level in before:
                logger.handlers = handlers
                logger.setLevel(level)


@contextlib.contextmanager
def _native_errors_to(file: io.TextIOBase) -> Iterator[None]:
    """Ray's C++ core writes to descriptor 2. Python's stderr moves to a copy of it meanwhile."""
    with contextlib.ExitStack() as stack:
        sys.stderr.flush()
        copy = stack.enter_context(os.fdopen(os.dup(2), "w", 1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(copy))
        os.dup2(file.fileno(), 2)
        stack.callback(os.dup2, copy.fileno(), 2)
        yield


@contextlib.contextmanager
def _appending(target: Location) -> Iterator[io.TextIOBase]:
    with tempfile.TemporaryDirectory() as spool:
        path = Path(target.path) if target.is_local else Path(spool, target.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not target.is_local and target.is_file():
            path.write_bytes(target.read_bytes())
        file = path.open("a", buffering=1, encoding="utf-8")
        try:
            yield file
        finally:
            # A full disk or an outage has its own message, which this must not replace.
            with contextlib.suppress(OSError, RaycapError):
                file.close()
                if not target.is_local:
                    target.write_bytes(path.read_bytes())
