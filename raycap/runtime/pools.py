"""The workers that each stage gets, so that a cluster grows with the work and nothing starves.

This is arithmetic on a cluster's capacity, without Ray. `--dry-run` prints the same answers.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from raycap.config import ResourceConfig, TextConfig
from raycap.errors import RaycapError

# Pools hold their CPUs while they live. If they held all, the tasks that feed them would never run.
_CPU_SHARE_OF_POOLS = 0.75
TASK_CPUS = 0.125
_MOST_WORKERS_A_CPU = 8
# More threads a worker would rent whole machines for little gain.
_MOST_RENTED_THREADS = 4
# The chunker is so fast that more than a few of its actors would only idle.
_MOST_CHUNKERS = 8
# Tasks that decode for one GPU. They run only while it wants more, so few GPUs get this many.
_MOST_IMAGE_DECODERS = 32
# A GPU goes on while a shard is opened or committed, and one stream from S3 would not feed it.
_MOST_SHARDS_A_GPU = 4


@dataclass(frozen=True)
class Pool:
    """A number of equal processes, and what each asks of Ray."""

    size: int
    cpus: float
    gpus: int
    threads: int
    image_decoders: "Pool | None" = None  # The tasks that decode for each, if not its threads.

    def __str__(self) -> str:
        workers = "workers" if self.size > 1 else "worker"
        text = f"{self.size} {'GPU' if self.gpus else 'CPU'} {workers}"
        if self.image_decoders:
            text += f", with up to {self.size * self.image_decoders.size} CPUs to decode"
        return text


@dataclass(frozen=True)
class Nodes:
    """Machines of one kind."""

    cpus: int
    gpus: int = 0
    count: int = 1
    memory: int = field(default=0, compare=False)  # Bytes for workers, or 0 if unknown.
    accelerator: str = field(default="", compare=False)  # Ray's name of its GPUs' type, if known.


@dataclass(frozen=True)
class Capacity:
    """The nodes that are up, or if the cluster `grows`, all that it may have."""

    nodes: tuple[Nodes, ...]
    grows: bool = False
    worker_memory: int = 0  # Bytes for each process that runs the model, if that is large.

    def __str__(self) -> str:
        cpus = sum(kind.cpus * kind.count for kind in self.nodes)
        return f"{'up to ' if self.grows else ''}{cpus} CPUs and {self.gpus} GPUs"

    @property
    def is_one_node(self) -> bool:
        return len(self.nodes) == 1 and not self.grows

    @property
    def cpus(self) -> int:
        return sum(kind.cpus * kind.count for kind in self._for_cpu_work)

    @property
    def gpus(self) -> int:
        return sum(kind.gpus * kind.count for kind in self.nodes)

    @property
    def cpus_per_node(self) -> int:
        return min(kind.cpus for kind in self._for_cpu_work)

    @property
    def _for_cpu_work(self) -> list[Nodes]:
        with_cpus = [kind for kind in self.nodes if kind.cpus and kind.count]
        if not with_cpus:
            raise RaycapError(
                "The Ray cluster has no CPUs, and no autoscaler that would add any. "
                "Start a worker node."
            )
        cheap = [kind for kind in with_cpus if not kind.gpus]
        return cheap if self.grows and cheap else with_cpus

    def _fitting_in_memory(self) -> int:
        """How many CPU workers can each hold the model."""
        return sum(
            kind.count * (max(kind.memory // self.worker_memory, 1) if kind.memory else kind.cpus)
            for kind in self._for_cpu_work
        )

    def without_gpus(self) -> Self:
        return replace(self, nodes=tuple(replace(kind, gpus=0) for kind in self.nodes))

    def uses_gpus(self, request: bool | None) -> bool:
        return self.gpus > 0 if request is None else request

    def pool(
        self,
        wanted: int | None,
        most: int,
        gpu: bool | None = False,
        threaded: bool = True,
        beside_another: bool = False,
    ) -> Pool:
        """`wanted` processes, or one a device up to `most`. With `gpu` None, on GPUs if any."""
        cpus = self.cpus
        if self.uses_gpus(gpu):
            return self._gpu_pool(wanted or max(min(self.gpus, most), 1))
        # Where nodes are up anyway, a pool uses more than it reserves. An autoscaler, though, adds
        # only the nodes that are reserved.
        # With a small share, the workers of a lost node would all crowd onto the others.
        budget = cpus * _CPU_SHARE_OF_POOLS
        if beside_another or self.is_one_node:
            budget /= 2
        usable = max(int(budget), 1) if self.grows else cpus
        if threaded and self.worker_memory:
            most = min(most, self._fitting_in_memory())
        size = wanted or max(min(usable, most), 1)
        if size > _MOST_WORKERS_A_CPU * cpus:
            raise RaycapError(
                f"resources: {size} CPU workers are asked for, and Ray has {self}. Ask for fewer."
            )
        threads = max(min(usable // size, self.cpus_per_node), 1) if threaded else 1
        if self.grows:
            threads = min(threads, _MOST_RENTED_THREADS)
        share = min(budget / size, threads)
        # Ray takes fractions only below one, to four decimals.
        return Pool(size, int(share) or round(share, 3), 0, threads)

    def _gpu_pool(self, size: int) -> Pool:
        if size > self.gpus:
            raise RaycapError(
                f"resources: {size} GPU worker{'s are' if size > 1 else ' is'} asked for, and Ray "
                f"has {self}. Ask for fewer, or set resources.gpu=false."
            )
        threads = min(kind.cpus // kind.gpus for kind in self.nodes if kind.gpus)
        # It reserves no CPU, so that CPU work on its node can never keep it from its GPU.
        return Pool(size, 0, 1, max(threads, 1))


def parsers(capacity: Capacity, resources: ResourceConfig, text: TextConfig, shards: int) -> Pool:
    most = min(shards, _MOST_CHUNKERS) if text.parser == "chunker" or text.distill else shards
    shares = not capacity.uses_gpus(resources.gpu)
    return capacity.pool(resources.parsers, most, threaded=False, beside_another=shares)


def encoders(capacity: Capacity, resources: ResourceConfig, shards: int) -> Pool:
    pool = capacity.pool(resources.encoders, shards, resources.gpu, beside_another=True)
    return with_image_decoders(pool, capacity)


def with_image_decoders(pool: Pool, capacity: Capacity) -> Pool:
    """A GPU takes more pixels than its own machine may decode, so all machines decode for it."""
    if not pool.gpus:
        return pool
    cpus = sum(kind.cpus * kind.count for kind in capacity.nodes)
    size = min(max(cpus // pool.size, 1), _MOST_IMAGE_DECODERS)
    # They must fit beside the parsers. An autoscaler, though, adds only what is reserved.
    share = 1 - _CPU_SHARE_OF_POOLS
    each = min(share * cpus, 1) if capacity.grows else share
    return replace(pool, image_decoders=Pool(size, each, 0, 1))


def shards_at_once(pool: Pool, shards: int) -> int:
    """How many shards each of the pool's actors has in hand."""
    return min(math.ceil(shards / pool.size), _MOST_SHARDS_A_GPU) if pool.gpus else 1


def decoders(capacity: Capacity, resources: ResourceConfig, pieces: int) -> Pool:
    """For Tune's trials and for the test set."""
    return capacity.pool(None, pieces, resources.gpu)
