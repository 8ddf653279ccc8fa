"""How many workers train together."""

from raycap.config import ResourceConfig
from raycap.runtime.pools import Capacity, Pool

# With fewer images each, more workers only add to the cost of exchanging gradients.
_IMAGES_PER_WORKER = {"cpu": 2, "gpu": 16}
_MOST_CPU_WORKERS = 4
# Each reader is a process of about 200 MB. A worker on CPUs cannot use up what two of them read.
_MOST_READERS = {"cpu": 2, "gpu": 8}


def trainers(capacity: Capacity, resources: ResourceConfig, batch_size: int) -> Pool:
    if capacity.uses_gpus(resources.gpu):
        most = batch_size // _IMAGES_PER_WORKER["gpu"]
    else:
        most = min(batch_size // _IMAGES_PER_WORKER["cpu"], _MOST_CPU_WORKERS)
    return capacity.pool(resources.workers, most, resources.gpu)


def readers(trainers: Pool) -> int:
    """How many tasks feed each training worker."""
    return min(2 * trainers.threads, _MOST_READERS["gpu" if trainers.gpus else "cpu"])
