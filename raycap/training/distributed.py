"""The few collective operations of data-parallel training. With one worker they are trivial."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class GradientExchange:
    """Sums the workers' gradients in one all-reduce, in bf16 on GPUs that have it.

    DistributedDataParallel would overlap that with the backward pass. But a worker that ran out of
    memory there would have sent only some buckets, and could not repeat the step in smaller parts.
    """

    def __init__(self, weights: list[Tensor], in_bf16: bool) -> None:
        """Every worker also takes the `weights` of rank 0."""
        for tensor in weights:
            dist.broadcast(tensor.detach(), 0)
        sizes = [tensor.numel() for tensor in weights]
        # Allocated now, so that no worker can run out of memory while the others wait for it.
        self.buffer = weights[0].new_empty(sum(sizes), dtype=torch.bfloat16 if in_bf16 else None)
        self.views = list(map(Tensor.view_as, self.buffer.split(sizes), weights))

    def sum_(self, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(self.views, gradients)
        dist.all_reduce(self.buffer)
        torch._foreach_copy_(gradients, self.views)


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
