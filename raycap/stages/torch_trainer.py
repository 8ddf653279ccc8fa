"""Two changes to Ray Train's TorchTrainer: how Ctrl-C ends it, and where its workers meet."""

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

_SECONDS_TO_ABORT = 10


class InterruptibleTrainer(TorchTrainer):
    """Ctrl-C raises KeyboardInterrupt. Ray's own handler exits instead, and stays after `fit`."""

    _controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        self._controller = controller

    def fit(self) -> Any:
        try:
            return super().fit()
        except KeyboardInterrupt:
            # On a Ray that outlives this call, the workers would otherwise train on.
            with contextlib.suppress(ray.exceptions.RayError):
                if self._controller:
                    ray.get(self._controller.abort.remote(), timeout=_SECONDS_TO_ABORT)
            raise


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
