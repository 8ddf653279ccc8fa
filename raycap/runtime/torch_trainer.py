"""Changes to Ray Train's TorchTrainer: what it retries, how Ctrl-C ends it, where workers meet."""

import contextlib
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.execution.failure_handling.default import DefaultFailurePolicy

from raycap.runtime.status_store import StatusStore

_SECONDS_TO_ABORT = 10


class Trainer(TorchTrainer):
    """Ctrl-C raises KeyboardInterrupt. Ray's own handler exits instead, and stays after `fit`."""

    _controller: Any = None

    def __init__(self, status_store: StatusStore, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._mailbox = status_store

    def _register_sigint_handler(self, controller: Any) -> None:
        self._controller = controller

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        policy = _RetryAccidents(self.run_config.failure_config, self._mailbox)
        options["failure_policy"] = policy
        return super()._initialize_and_run_controller(**options)  # type: ignore[misc]

    def fit(self) -> Any:
        try:
            return super().fit()
        except KeyboardInterrupt:
            # On a Ray that outlives this call, the workers would otherwise train on.
            with contextlib.suppress(ray.exceptions.RayError):
                if self._controller:
                    ray.get(self._controller.abort.remote(), timeout=_SECONDS_TO_ABORT)
            raise


class _RetryAccidents(DefaultFailurePolicy):
    """A failure that a worker has explained, such as a NaN or a full disk, would only recur."""

    def __init__(self, failure_config: Any, status_store: StatusStore) -> None:
        super().__init__(failure_config)
        self.status_store = status_store

    def _is_retryable_error(self, error: Any) -> bool:
        return not self.status_store.read("failure") and super()._is_retryable_error(error)


@dataclass
class OneMachineConfig(TorchConfig):
    """Workers meet at a file. Ray's TCPStore listens on every interface, whatever its address."""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="raycap-rendezvous-")
        size, url = len(worker_group), f"file://{self.folder.name}/store"
        joining = [
            worker_group.execute_single_async(rank, _join, backend_config, url, rank, size)
            for rank in range(size)
        ]
        ray.get(joining)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config)
        self.folder.cleanup()


def _join(config: TorchConfig, url: str, rank: int, size: int) -> None:
    if config.backend == "nccl":
        torch.cuda.set_device(get_device())
    timeout = timedelta(seconds=config.timeout_s)
    dist.init_process_group(config.backend, url, timeout, world_size=size, rank=rank)
