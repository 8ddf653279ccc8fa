"""Samples from tar shards through Ray Data to the driver, against `ray.data.read_webdataset`."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import ray.data

from benchmarks.speed.on_ray import generated_shards, own_ray
from benchmarks.speed.timing import Options, Result, interleaved
from raycap.data.shards.shard import Shard, read_shard
from raycap.runtime.cluster import Cluster

_SAMPLES_A_BLOCK = 256


def measure(options: Options) -> Result:
    count, each = (4, 256) if options.quick else (12, 2048)
    with own_ray() as (cluster, folder):
        shards = generated_shards(folder, count, each, (160, 120))
        sides = [lambda: ours(shards, cluster), lambda: stock(shards)]
        if len(totals := {side() for side in sides}) > 1:
            raise AssertionError(f"The two sides read different things: {totals}")
        mine, theirs = interleaved(list(sides), 1 if options.quick else 3, None)
    samples, _, size = totals.pop()
    notes = f"{size / samples / 1e3:.0f} kB images"
    return Result("samples", samples / mine, samples / theirs, notes=notes)


def ours(shards: list[Shard], cluster: Cluster) -> tuple[int, int, int]:
    """The samples, captions and bytes of images that arrived."""

    def blocks(shard: Shard) -> Iterator[list[Any]]:
        samples = read_shard(shard)
        while block := list(itertools.islice(samples, _SAMPLES_A_BLOCK)):
            yield block

    arrived = itertools.chain.from_iterable(cluster.tasks("read", shards, blocks))
    return _totals((sample.entry.captions, sample.image) for sample in arrived)


def stock(shards: list[Shard]) -> tuple[int, int, int]:
    """Its default decoder would also decode the images, which raycap's reader leaves to later."""

    def decode(sample: dict[str, Any]) -> dict[str, Any]:
        return {"jpg": sample["jpg"], "captions": json.loads(sample["json"])["captions"]}

    dataset = ray.data.read_webdataset([shard.location.path for shard in shards], decoder=decode)
    dataset.context.enable_progress_bars = False
    batches = dataset.iter_batches(batch_size=None)
    return _totals(pair for x in batches for pair in zip(x["captions"], x["jpg"], strict=True))


def _totals(samples: Iterator[tuple[Any, bytes]]) -> tuple[int, int, int]:
    sizes = [(len(captions), len(image)) for captions, image in samples]
    return len(sizes), sum(count for count, _ in sizes), sum(size for _, size in sizes)
