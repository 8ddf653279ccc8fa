"""The few collective operations of the loop. Without a process group they are trivial."""

from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wrap_ddp(model: nn.Module) -> nn.Module:
    if workers() == 1:
        return model
    # No buffer changes in training.
    return DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)


def total(values: Tensor) -> Tensor:
    if workers() > 1:
        dist.all_reduce(values)
    return values


def gathered(mine: list[T]) -> list[T]:
    """Every worker's list, joined in rank order."""
    if workers() == 1:
        return mine
    lists: list[list[T]] = [[] for _ in range(workers())]
    dist.all_gather_object(lists, mine)
    return [item for items in lists for item in items]


def barrier() -> None:
    if workers() > 1:
        dist.barrier()
