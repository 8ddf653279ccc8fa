"""The workers that each stage asks for. `--dry-run` prints the same answers."""

from raycap.config import ResourceConfig, TextConfig
from raycap.runtime.capacity import Capacity, Pool

# The chunker is so fast that more than a few of its actors would only idle.
_MOST_CHUNKERS = 8
# With fewer images each, more workers only add to the cost of exchanging gradients.
_IMAGES_PER_WORKER = {"cpu": 2, "gpu": 16}
_MOST_CPU_WORKERS = 4
# Each reader is a process of about 200 MB. A worker on CPUs cannot use up what two of them read.
_MOST_READERS = {"cpu": 2, "gpu": 8}


def parsers(capacity: Capacity, resources: ResourceConfig, text: TextConfig, shards: int) -> Pool:
    most = min(shards, _MOST_CHUNKERS) if text.parser == "chunker" or text.distill else shards
    shares = not capacity.uses_gpus(resources.gpu)
    return capacity.pool(resources.parsers, most, threaded=False, beside_another=shares)


def encoders(capacity: Capacity, resources: ResourceConfig, shards: int) -> Pool:
    return capacity.pool(resources.encoders, shards, resources.gpu, beside_another=True)


def trainers(capacity: Capacity, resources: ResourceConfig, batch_size: int) -> Pool:
    if capacity.uses_gpus(resources.gpu):
        most = batch_size // _IMAGES_PER_WORKER["gpu"]
    else:
        most = min(batch_size // _IMAGES_PER_WORKER["cpu"], _MOST_CPU_WORKERS)
    return capacity.pool(resources.workers, most, resources.gpu)


def readers(trainers: Pool) -> int:
    """How many tasks feed each training worker."""
    return min(2 * trainers.threads, _MOST_READERS["gpu" if trainers.gpus else "cpu"])


def decoders(capacity: Capacity, resources: ResourceConfig, pieces: int) -> Pool:
    """For Tune's trials and for the test set."""
    return capacity.pool(None, pieces, resources.gpu)
