"""`prepare`'s actor with an encoder that sleeps, as a GPU's caller does, against taking turns."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.speed.on_ray import generated_shards
from benchmarks.speed.timing import Options, Result, interleaved
from raycap.config import EncoderConfig
from raycap.data.batching import sample_batches
from raycap.data.cache.files import ShardFiles, write_features
from raycap.data.samples import Sample
from raycap.data.shards import read_shard
from raycap.models.vision.encoder import ImageEncoder
from raycap.runtime import Pool
from raycap.stages.prepare.actors import EncodeImages, ShardJob
from raycap.storage import Location

_SECONDS_AN_IMAGE = 0.008
_SHAPE, _BATCH, _PHOTOS_A_SHARD = (49, 384), 16, 128


class _SleepingEncoder(ImageEncoder):
    def forward(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def encode(self, pixels: Any) -> np.ndarray:
        time.sleep(_SECONDS_AN_IMAGE * len(pixels))
        return np.zeros((len(pixels), *_SHAPE), np.float16)


def measure(options: Options) -> Result:
    encoder = _SleepingEncoder(EncoderConfig())
    actor = EncodeImages(lambda: encoder, Pool(1, 1, 0, 1))
    actor.batch_size = _BATCH
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as two_shards:
        folder = Location.of(scratch)
        shards = generated_shards(folder, 2 if options.quick else 6, _PHOTOS_A_SHARD, (500, 375))
        files = [ShardFiles(folder / "none", folder / f"out/{n}") for n in range(len(shards))]
        jobs = list(map(ShardJob, shards, files))

        def overlapped() -> None:
            (folder / "out").remove()
            list(two_shards.map(actor, jobs))

        def in_turns() -> None:
            for job in jobs:
                samples = (x for x in read_shard(job.shard) if isinstance(x, Sample))
                rows: list[tuple[str, np.ndarray]] = []
                for batch in sample_batches(samples, _BATCH):
                    features = encoder.encode([encoder.transform(x.image) for x in batch])
                    rows += zip((x.key for x in batch), features, strict=True)
                write_features(job.files.features, rows, _SHAPE, [])

        ours, theirs = interleaved([overlapped, in_turns], 1 if options.quick else 3, None)
    images = len(jobs) * _PHOTOS_A_SHARD
    notes = f"it sleeps {1000 * _SECONDS_AN_IMAGE:g} ms an image; JPEGs of 500×375"
    return Result("images", images / ours, images / theirs, 1 / _SECONDS_AN_IMAGE, notes)
