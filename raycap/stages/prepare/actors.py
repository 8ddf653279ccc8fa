"""The actors of `prepare`. Each takes a shard, and commits one file for it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raycap.data.batching import read_ahead, sample_batches
from raycap.data.cache.files import (
    CachedSample,
    ShardFiles,
    write_captions,
    write_cosines,
    write_features,
)
from raycap.data.samples import (
    BadSample,
    Problem,
    Sample,
    lacks_level,
    sentences_to_parse,
    take_parses,
    texts_at,
)
from raycap.data.shards import Shard, read_shard
from raycap.machine import keep_freed_memory
from raycap.runtime import Pool
from raycap.stages.prepare.distill import read_labels
from raycap.storage import Location
from raycap.storage.lock import local_copy
from raycap.text.decompose import decompose
from raycap.text.parsers import Parser

_PIXELS_PER_THREAD = 4 * 224 * 224
_MAX_BATCH = 128


@dataclass(frozen=True)
class ShardJob:
    shard: Shard
    files: ShardFiles
    labels: Location | None = None  # A teacher's parses of the shard's first captions.


@dataclass(frozen=True)
class ScoreJob:
    shard: Shard
    cosines: Location


class ParseCaptions:
    def __init__(self, load: Callable[[], Parser], level: str) -> None:
        self.parser, self.level = load(), level

    def __call__(self, job: ShardJob) -> ShardJob:
        if job.files.captions.exists():
            return job
        rows, problems = [], []
        for item in read_shard(job.shard):
            if isinstance(item, Problem):
                key = item.where.removeprefix(f"{job.shard.location}: ")
                problems.append(Problem(key, item.cause))
            else:
                rows.append(CachedSample(item.key, item.entry, [], item.extent))
        texts = [text for row in rows for text in sentences_to_parse(row.entry, self.level)]
        examples = read_labels(job.labels) if job.labels else []
        labelled = [decompose(example.words, example.phrases) for example in examples]
        parses = iter(labelled + self.parser.parse(texts[len(labelled) :]))
        other_level = sum(lacks_level(row.entry, self.level) for row in rows)
        for row in rows:
            row.parses = take_parses(row.entry, self.level, parses)
            row.entry.captions = texts_at(row.entry, self.level)
        write_captions(job.files.captions, rows, problems, other_level)
        return job


class EncodeImages:
    """Reading, decoding and encoding each have a thread, so that a GPU need not wait."""

    def __init__(self, load: Callable[[], Any], pool: Pool) -> None:
        # Imported here, so that parser actors start without torch.
        from raycap.models.devices import setup_device

        keep_freed_memory()
        self.encoder = load().to_inference(setup_device(pool.gpus > 0, pool.threads))
        self.shape = self.encoder.shape()
        # On a CPU, small batches keep the activations in its caches.
        per_thread = max(_PIXELS_PER_THREAD // self.encoder.config.size**2, 1)
        self.batch_size = _MAX_BATCH if pool.gpus else min(per_thread * pool.threads, _MAX_BATCH)
        self.map = ThreadPoolExecutor(pool.threads).map if pool.threads > 1 else map
        self.device_in_use = threading.Lock()

    def __call__(self, job: ShardJob) -> ShardJob:
        if not job.files.features.exists():
            problems: list[Problem] = []
            rows = self._encode(job.shard, problems)
            write_features(job.files.features, rows, self.shape, problems)
        return job

    def _encode(self, shard: Shard, problems: list[Problem]) -> Iterator[tuple[str, np.ndarray]]:
        samples = (item for item in read_shard(shard) if isinstance(item, Sample))
        files = read_ahead(sample_batches(samples, self.batch_size))
        for keys, pixels in read_ahead(self._decoded(files, problems)):
            with self.device_in_use:
                features = self.encoder.encode(pixels)
            yield from zip(keys, features, strict=True)

    def _decoded(
        self, batches: Iterator[list[Sample]], problems: list[Problem]
    ) -> Iterator[tuple[list[str], list[np.ndarray]]]:
        for batch in batches:
            usable = {}
            for sample, result in zip(batch, self.map(self._pixels, batch), strict=True):
                if isinstance(result, Problem):
                    problems.append(result)
                else:
                    usable[sample.key] = result
            if usable:
                yield list(usable), list(usable.values())

    def _pixels(self, sample: Sample) -> np.ndarray | Problem:
        try:
            return self.encoder.transform(sample.image)
        except BadSample as error:
            return Problem(sample.key, str(error))


class ScoreCaptions:
    """Scores all of a shard's captions, so that other splits or shares need no new scores."""

    def __init__(self, model: Location, identity: str, level: str, pool: Pool) -> None:
        from raycap.models.devices import setup_device
        from raycap.models.vision.siglip import SiglipScorer

        device = setup_device(pool.gpus > 0, pool.threads)
        self.scorer = SiglipScorer(local_copy(model, identity), device)
        self.texts_of = partial(texts_at, level=level)

    def __call__(self, job: ScoreJob) -> ScoreJob:
        if not job.cosines.exists():
            scored = self.scorer.score(read_shard(job.shard), self.texts_of)
            usable = (item for item in scored if not isinstance(item, Problem))
            write_cosines(job.cosines, {sample.key: cosines for sample, cosines in usable})
        return job
