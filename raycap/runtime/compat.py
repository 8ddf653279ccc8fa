"""Every use of Ray's private API. Check this file when Ray's version changes.

Each function imports what it needs, since Ray Train loads torch and most callers need neither.
"""

import contextlib
import functools
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

HEAD_RESOURCE = "node:__internal_head__"
NODE_LABEL = "ray.io/node-id"
_KV_NAMESPACE = "raycap"
_SECONDS_A_SCHEDULER_STEP = 0.05
_SECONDS_TO_ABORT = 10
_SECONDS_BETWEEN_POLLS = 0.5


def count_cpus() -> int:
    """As Ray would count them, without starting Ray."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def worker_logs_folder() -> str | None:
    from ray._private.worker import _global_node

    return _global_node.get_logs_dir_path() if _global_node else None


@contextlib.contextmanager
def local_only_settings() -> Iterator[None]:
    """Ray reads these on import, which may have been too early for environment variables."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    before = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def workers_launched_by(script: str) -> Iterator[str]:
    """For a Ray that starts inside. Yields the path of Ray's own script."""
    from ray._private import ray_constants
    from ray._private.workers import setup_worker

    own, ray_constants.SETUP_WORKER_FILENAME = ray_constants.SETUP_WORKER_FILENAME, script
    try:
        yield setup_worker.__file__
    finally:
        ray_constants.SETUP_WORKER_FILENAME = own


def keep_idle_workers() -> dict[str, Any]:
    """Ray would end the readers between epochs, and each takes seconds of CPU to start again."""
    # New each time, since `ray.init` writes its own spill folder into the inner dict.
    return {"_system_config": {"idle_worker_killing_time_threshold_ms": 600_000}}


def internal_kv(operation: str, *arguments: Any, **options: Any) -> Any:
    """`put`, `get` or `del` in the key-value store of Ray's head."""
    from ray.experimental import internal_kv

    call = getattr(internal_kv, f"_internal_kv_{operation}")
    return call(*arguments, namespace=_KV_NAMESPACE, **options)


@functools.cache
def scheduler_throttle() -> type:
    """A callback for Ray Data, whose scheduler spins and takes a core while its consumer lags."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Throttle(ExecutionCallback):
        last_step = 0.0

        def on_execution_step(self, executor: Any) -> None:
            time.sleep(max(self.last_step + _SECONDS_A_SCHEDULER_STEP - time.monotonic(), 0))
            self.last_step = time.monotonic()

    return Throttle


def map_with_retries(dataset: Any, work: Any, retries: int, **options: Any) -> Any:
    """`map_batches` that gives up. Ray 2.61 deprecates the only way to say so, and has no other."""
    name = "max_task_retries" if isinstance(work, type) else "max_retries"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(work, **options, **{name: retries})


def fit_torch_trainer(
    work: Callable[[], None],
    is_fatal: Callable[[], Any],
    is_stopped: Callable[[], Any],
    **options: Any,
) -> None:
    """`TorchTrainer.fit`, with no retry once `is_fatal()`, and with KeyboardInterrupt on Ctrl-C.

    Off the main thread no signal ends the wait, so the controller aborts once `is_stopped()`.
    """
    import ray
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.failure_handling.default import DefaultFailurePolicy

    class FailurePolicy(DefaultFailurePolicy):
        def _is_retryable_error(self, error: Any) -> bool:
            return not is_fatal() and super()._is_retryable_error(error)

    class AbortWhenStopped(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            threading.Thread(target=self.watch, daemon=True).start()

        def watch(self) -> None:
            while not is_stopped():
                time.sleep(_SECONDS_BETWEEN_POLLS)
            ray.get_runtime_context().current_actor.abort.remote()

    class Trainer(TorchTrainer):
        controller: Any = None

        def _register_sigint_handler(self, controller: Any) -> None:
            self.controller = controller  # Ray's own handler exits, and stays after `fit`.

        def _initialize_and_run_controller(self, **options: Any) -> Any:
            options["failure_policy"] = FailurePolicy(self.run_config.failure_config)  # type: ignore[arg-type]
            if threading.current_thread() is not threading.main_thread():
                options["callbacks"].append(AbortWhenStopped())
            return super()._initialize_and_run_controller(**options)  # type: ignore[misc]

    trainer = Trainer(work, **options)
    try:
        trainer.fit()
    except KeyboardInterrupt:
        # On a Ray that outlives this call, the workers would otherwise train on.
        with contextlib.suppress(ray.exceptions.RayError):
            if trainer.controller:
                ray.get(trainer.controller.abort.remote(), timeout=_SECONDS_TO_ABORT)
        raise


def file_rendezvous_config(backend: str) -> Any:
    """A TorchConfig whose workers meet at a file. Ray's TCPStore listens on every interface."""
    import ray
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class FileBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            self.folder = tempfile.TemporaryDirectory(prefix="raycap-rendezvous-")
            size, url = len(worker_group), f"file://{self.folder.name}/store"
            join = _init_process_group, backend, backend_config.timeout_s, url
            ray.get([worker_group.execute_single_async(n, *join, n, size) for n in range(size)])

        def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
            super().on_shutdown(worker_group, backend_config)
            self.folder.cleanup()

    class FileConfig(TorchConfig):
        backend_cls: Any = FileBackend

    return FileConfig(backend=backend)


def prepared_torch_config(backend: str, prepare: Callable[[], None]) -> Any:
    """A TorchConfig whose workers each call `prepare` before they connect."""
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class PreparedBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            worker_group.execute(prepare)
            super().on_start(worker_group, backend_config)

    class PreparedConfig(TorchConfig):
        backend_cls: Any = PreparedBackend

    return PreparedConfig(backend=backend)


def _init_process_group(backend: str, seconds: int, url: str, rank: int, size: int) -> None:
    import torch
    from ray.train.torch import get_device

    if backend == "nccl":
        torch.cuda.set_device(get_device())
    torch.distributed.init_process_group(backend, url, timedelta(seconds=seconds), size, rank)


def serve_http_address() -> tuple[str, int] | None:
    """The host and port of a Ray Serve that is already running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def bind_replica_grpc(address: str) -> None:
    """A Serve replica opens a gRPC port on every interface, after its constructor."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
