"""The few collective operations of the loop. Without a process group they are trivial."""

from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wrap_ddp(model: nn.Module) -> nn.Module:
    if get_world_size() == 1:
        return model
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # No buffer changes in training. The argument for this has different names in torch's releases.
    ddp.broadcast_buffers = False
    return ddp


def all_reduce(values: Tensor) -> Tensor:
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def all_gather(items: list[T]) -> list[T]:
    """Every worker's list, joined in rank order."""
    if get_world_size() == 1:
        return items
    lists: list[list[T]] = [[] for _ in range(get_world_size())]
    dist.all_gather_object(lists, items)
    return [item for part in lists for item in part]


def barrier() -> None:
    if get_world_size() > 1:
        dist.barrier()
