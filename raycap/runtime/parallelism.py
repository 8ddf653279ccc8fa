"""How many workers train together: the fewest with which a step is about as fast as it can be.

More workers share a step's arithmetic, but each must exchange all the gradients. The times are
derived from FLOPs and bytes, so that they are known before any machine is rented. They are rough,
and serve only to compare numbers of workers. No GPU's figure has been measured.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raycap.config import ResourceConfig
from raycap.runtime.pools import Capacity, Nodes, Pool


@dataclass(frozen=True)
class _Device:
    flops: float  # A second.
    link: float  # Bytes a second to another device of the same machine.
    gradient_bytes: int = 2  # Of each weight, as it is exchanged.


_PCIE, _NVLINK = 5e9, 100e9
_NETWORK = 1.25e9  # 10 Gbit/s between machines.
# By Ray's accelerator type, at 40% of the peak in bf16, or in fp32 for a card without bf16.
_GPUS = {
    "T4": _Device(3e12, _PCIE, 4),
    "V100": _Device(6e12, _NVLINK, 4),
    "A10G": _Device(28e12, _PCIE),
    "L4": _Device(48e12, _PCIE),
    "A100": _Device(125e12, _NVLINK),
    "L40S": _Device(145e12, _PCIE),
    "H100": _Device(396e12, _NVLINK),
    "H200": _Device(396e12, _NVLINK),
}
_CPU_CORE = _Device(60e9, 0.75e9, 4)
# Python and the launches of kernels take this long, however little there is to compute.
_HOST_SECONDS = 0.01
_WORTH_MORE_WORKERS = 1.15
_MOST_CPU_WORKERS = 4
# Each reader is a process of about 200 MB. A worker on CPUs cannot use up what two of them read.
_MOST_READERS = {"cpu": 2, "gpu": 8}


@dataclass(frozen=True)
class StepCost:
    """What a step of one phase needs."""

    flops_an_image: float
    trained_weights: int
    epochs: int = 1


def trainers(
    capacity: Capacity, resources: ResourceConfig, batch_size: int, phases: Sequence[StepCost] = ()
) -> Pool:
    """Without `phases`, which need the model, it is the most workers that could be chosen."""
    on_gpus = capacity.uses_gpus(resources.gpu)
    most = batch_size if on_gpus else min(batch_size // 2, _MOST_CPU_WORKERS)
    largest = capacity.pool(resources.workers, most, resources.gpu)
    if resources.workers or not phases:
        return largest
    sizes = range(min(resources.min_workers, largest.size), largest.size + 1)
    options = [capacity.pool(size, size, resources.gpu) for size in sizes]
    seconds = [step_seconds(capacity, pool, batch_size, phases) for pool in options]
    enough = _WORTH_MORE_WORKERS * min(seconds)
    return next(pool for pool, taken in zip(options, seconds, strict=True) if taken <= enough)


def describe_choice(
    capacity: Capacity, resources: ResourceConfig, batch_size: int, phases: Sequence[StepCost]
) -> str | None:
    """Why some devices stay unused, if they do."""
    chosen = trainers(capacity, resources, batch_size, phases)
    largest = trainers(capacity, resources, batch_size)
    if chosen.size * chosen.threads >= largest.size * largest.threads:
        return None
    ours, theirs = (1000 * step_seconds(capacity, x, batch_size, phases) for x in (chosen, largest))
    return (
        f"More workers would gain little or nothing: a step should take about {ours:,.0f} ms on "
        f"{chosen}, and {theirs:,.0f} ms on {largest}. resources.workers sets the number."
    )


def step_seconds(
    capacity: Capacity, pool: Pool, batch_size: int, phases: Sequence[StepCost]
) -> float:
    """The mean over all epochs."""
    if pool.gpus:
        nodes = max(capacity.nodes, key=lambda kind: kind.gpus)
        device = _gpu_of(nodes)
        flops, is_one_machine = device.flops, pool.size <= nodes.gpus
    else:  # A decoder's small products gain less from threads than from processes.
        device = _CPU_CORE
        flops, is_one_machine = device.flops * math.sqrt(pool.threads), capacity.is_one_node
    link = device.link if is_one_machine else min(device.link, _NETWORK)
    # In a ring all-reduce, each worker sends all but its own share of the gradients twice.
    copies_sent = 2 * (pool.size - 1) / pool.size
    total = 0.0
    for phase in phases:
        compute = math.ceil(batch_size / pool.size) * phase.flops_an_image / flops
        exchange = copies_sent * phase.trained_weights * device.gradient_bytes / link
        total += phase.epochs * (max(compute, _HOST_SECONDS) + exchange)
    return total / sum(phase.epochs for phase in phases)


def _gpu_of(nodes: Nodes) -> _Device:
    """Types may have a suffix, as in A100-80G. An unknown card counts as a modest one."""
    return _GPUS.get(nodes.accelerator.partition("-")[0], _GPUS["A10G"])


def readers(trainers: Pool) -> int:
    """How many tasks feed each training worker."""
    return min(2 * trainers.threads, _MOST_READERS["gpu" if trainers.gpus else "cpu"])
