"""Joining a Ray cluster or starting one, and sharing out its CPUs so that nothing starves."""

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage import Location

# Pools hold their CPUs while they live. If they held all, the tasks that feed them would never run.
_CPU_SHARE_OF_A_POOL = 0.375
TASK_CPUS = 0.125
_WORKER_ENVIRONMENT = {"RAY_DATA_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Pool:
    """A number of like processes, and what each asks of Ray."""

    size: int
    cpus: float
    gpus: int
    threads: int

    def __str__(self) -> str:
        return f"{self.size} {'GPU' if self.gpus else 'CPU'} worker{'s' * (self.size > 1)}"


@dataclass(frozen=True)
class Capacity:
    cpus: int
    gpus: int
    cpus_per_node: int

    def uses_gpus(self, wish: bool | None) -> bool:
        return self.gpus > 0 if wish is None else wish

    def pool(self, wanted: int | None, most: int, gpu: bool | None = False) -> Pool:
        """`wanted` processes, or one a device up to `most`. With `gpu` None, on GPUs if any."""
        on_gpu = self.uses_gpus(gpu)
        size = wanted or max(min(self.gpus if on_gpu else self.cpus, most), 1)
        if on_gpu and size > self.gpus:
            raise RaycapError(
                f"resources: {size} GPU workers are asked for, and Ray has {self.gpus} GPUs. "
                "Ask for fewer, or set resources.gpu=false."
            )
        threads = max(min(self.cpus // size, self.cpus_per_node), 1)
        cpus = min(self.cpus / size, threads) * _CPU_SHARE_OF_A_POOL
        # Ray takes fractions only below one, to four decimals.
        return Pool(size, int(cpus) or round(cpus, 3), int(on_gpu), threads)


class Cluster(contextlib.ExitStack):
    """Ray, started when a stage first needs it: a finished run starts none."""

    def __init__(self, address: str | None, log: Location) -> None:
        super().__init__()
        self.address = address or os.environ.get("RAY_ADDRESS") or None
        self.log = log
        self._capacity: Capacity | None = None

    @property
    def started(self) -> bool:
        return self._capacity is not None

    @property
    def embedded(self) -> bool:
        """Whether Ray is confined to this machine, be it started here or by the caller."""
        import ray

        return bool(ray.util.get_node_ip_address() in ("127.0.0.1", "::1"))

    def __enter__(self) -> Self:
        return self

    def start(self) -> Capacity:
        if self._capacity is None:
            self._connect()
            self._capacity = _measure()
            self.require_shared(self.log.parent)
        return self._capacity

    def _connect(self) -> None:
        import ray

        from raycap.stages.embedded import embedded_ray
        from raycap.stages.ray_logs import logs_to

        self.enter_context(logs_to(self.log))
        if ray.is_initialized():
            return
        if self.address in (None, "local"):
            say(f"Starting Ray on this machine. Its log is {self.log}")
            self.enter_context(embedded_ray(_WORKER_ENVIRONMENT))
        else:
            say(f"Joining Ray at {self.address}. Its log is {self.log}")
            try:
                ray.init(self.address, log_to_driver=False, configure_logging=False)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise RaycapError(f"{self.address}: cannot join Ray there: {error}") from error
            self.callback(ray.shutdown)
        if node := ray._private.worker._global_node:
            logging.getLogger("ray").info("Workers' logs are in %s", node.get_logs_dir_path())

    def require_shared(self, *places: Location) -> None:
        """Refuse local paths that another node of the cluster cannot see."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = ray.get_runtime_context().get_node_id()
        others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
        exists = ray.remote(num_cpus=0)(os.path.exists)
        for place in (place for place in places if place.is_local and others):
            with _proof_of(place) as proof:
                for node in others:
                    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                    if not ray.get(exists.options(scheduling_strategy=there).remote(proof.path)):
                        raise RaycapError(
                            f"{place}: node {node['NodeManagerAddress']} cannot see this path. "
                            "Use a disk that all nodes mount, or an s3:// URI."
                        )


@contextlib.contextmanager
def _proof_of(place: Location) -> Iterator[Location]:
    """A file that exists elsewhere only if `place` is shared: a folder's name proves nothing."""
    if place.is_file():
        yield place
        return
    probe = place / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    try:
        yield probe
    finally:
        probe.remove()


def _measure() -> Capacity:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    # A cluster that scales from zero has no CPUs yet: asking for one brings a node.
    per_node = min(filter(None, cpus), default=1)
    return Capacity(max(sum(cpus), 1), int(sum(node.get("GPU", 0) for node in nodes)), per_node)
