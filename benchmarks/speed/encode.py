"""`prepare` on photos in steady state, against eager fp32 PyTorch in as many processes."""

import statistics
import time

import numpy as np
import ray

from benchmarks.speed.on_ray import generated_shards, own_ray
from benchmarks.speed.timing import Options, Result, cpu_instructions
from raycap.models.devices import setup_device
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.recipes import load_config
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.runtime.pools import Pool
from raycap.stages.prepare import stage as prepare
from raycap.stages.prepare.plan import PreparePlan, plan_prepare
from raycap.stages.prepare.steps import actor_steps
from raycap.storage import Location

_PHOTOS_A_SHARD = 128  # As ingest makes them of Flickr8k.


def measure(options: Options) -> Result:
    config, timed = load_config(), 1 if options.quick else 2  # Shards for each encoder.
    with own_ray() as (cluster, folder):
        encoder, plain = (
            prepare.publish_encoder(GridEncoder.from_config(x), folder)
            for x in (config.encoder, load_config("paper").encoder)
        )
        pool = pools.encoders(cluster.start(), config.resources, cluster.start().cpus)
        shards = generated_shards(folder, (timed + 2) * pool.size, _PHOTOS_A_SHARD, (500, 375))
        bare = [_Bare.remote(plain, pool) for _ in range(pool.size)]  # type: ignore[attr-defined]
        ours, theirs, sections = [], [], (config.data, config.text, config.model)
        for turn in range(1 if options.quick else 2):
            ray.get([actor.rate.remote(1) for actor in bare])
            theirs.append(sum(ray.get([x.rate.remote(_PHOTOS_A_SHARD) for x in bare])))
            work = plan_prepare(shards, encoder, folder / f"cache-{turn}", *sections)
            ours.append(_steady_rate(work, cluster, pool))
    notes = f"{config.encoder.name} on {pool}; {cpu_instructions()}; JPEGs of 500×375"
    return Result("images", statistics.fmean(ours), statistics.fmean(theirs), notes=notes)


def _steady_rate(work: PreparePlan, cluster: Cluster, pool: Pool) -> float:
    """Without each encoder's first shard, which loads it, and last, when others may be idle."""
    steps = actor_steps(work, cluster, len(work.jobs), len(work.jobs))
    done = [time.monotonic() for _ in cluster.actors("prepare", work.jobs, *steps)]
    first, last = done[: pool.size], done[-2 * pool.size : -pool.size]
    seconds = statistics.fmean(last) - statistics.fmean(first)
    return (len(done) - 2 * pool.size) * _PHOTOS_A_SHARD / seconds


@ray.remote(num_cpus=0)
class _Bare:
    """Eager PyTorch at 224 px with as many threads, on pixels that are in memory."""

    def __init__(self, encoder: Location, pool: Pool) -> None:
        self.encoder = GridEncoder.load(encoder).to_inference(
            setup_device(pool.gpus > 0, pool.threads)
        )
        shape = (128 if pool.gpus else 4 * pool.threads, *2 * [self.encoder.config.size], 3)
        self.pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def rate(self, images: int) -> float:
        batches, start = -(-images // len(self.pixels)), time.monotonic()
        for _ in range(batches):
            self.encoder.encode(self.pixels)
        return batches * len(self.pixels) / (time.monotonic() - start)
