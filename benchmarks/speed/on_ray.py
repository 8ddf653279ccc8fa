"""What the rows that run on Ray share: a Ray of their own, and generated shards."""

import contextlib
import io
import tempfile
from collections.abc import Iterator

import numpy as np
from PIL import Image

from benchmarks.speed.rescore import generated_captions
from raycap.data.samples import Entry, Sample
from raycap.data.shards.shard import Shard, write_shard
from raycap.runtime.cluster import Cluster
from raycap.storage import Location

_DIFFERENT_IMAGES = 32


@contextlib.contextmanager
def own_ray() -> Iterator[tuple[Cluster, Location]]:
    """With a folder for the row's files."""
    with tempfile.TemporaryDirectory(prefix="raycap-bench-") as scratch:
        folder = Location(scratch)
        with Cluster("local", folder / "ray.log") as cluster:
            cluster.start()
            yield cluster, folder


def generated_shards(folder: Location, count: int, each: int, size: tuple[int, int]) -> list[Shard]:
    """As `raycap ingest` writes them: a JPEG, a .json with five captions, and a .txt."""
    images = [_jpeg(seed, size) for seed in range(_DIFFERENT_IMAGES)]
    captions = [list(map(" ".join, group)) for group in generated_captions(each)[1]]

    def samples(shard: int) -> Iterator[Sample]:
        for n, texts in enumerate(captions):
            key = f"{shard}-{n}"
            yield Sample(key, Entry(key, f"{key}.jpg", texts), images[n % len(images)])

    return [write_shard(folder / f"{n}.tar", "train", samples(n)) for n in range(count)]


def _jpeg(seed: int, size: tuple[int, int]) -> bytes:
    """Enlarged noise, which takes about as many bytes a pixel as a photo."""
    noise = np.random.default_rng(seed).integers(256, size=(size[1] // 4, size[0] // 4, 3))
    file = io.BytesIO()
    Image.fromarray(noise.astype(np.uint8)).resize(size).save(file, "JPEG", quality=85)
    return file.getvalue()
