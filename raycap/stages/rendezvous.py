"""Forming the process group on one machine without opening a port to the network.

Ray Train meets at a TCPStore, which listens on every interface whatever address it is given.
"""

import tempfile
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, get_device
from ray.train.torch.config import _TorchBackend


@dataclass
class OneMachineConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="raycap-rendezvous-")
        size, url = len(worker_group), f"file://{self.folder.name}/store"
        joining = [
            worker_group.execute_single_async(rank, _join, backend_config, url, rank, size)
            for rank in range(size)
        ]
        ray.get(joining)

    def on_shutdown(self, worker_group: Any, backend_config: TorchConfig) -> None:
        super().on_shutdown(worker_group, backend_config)
        self.folder.cleanup()


def _join(config: TorchConfig, url: str, rank: int, size: int) -> None:
    if config.backend == "nccl":
        torch.cuda.set_device(get_device())
    timeout = timedelta(seconds=config.timeout_s)
    dist.init_process_group(config.backend, url, timeout, world_size=size, rank=rank)
