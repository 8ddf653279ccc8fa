"""The actors of `prepare`. Each takes a shard, and commits one file for it."""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raycap.data.cache.files import (
    CachedSample,
    ShardFiles,
    write_captions,
    write_cosines,
    write_features,
)
from raycap.data.cache.thumbnails import with_thumbnail, write_thumbnails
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
from raycap.migrations import read_stored, write_stored
from raycap.progress import Progress
from raycap.runtime import ActorStep, Cluster, Pool
from raycap.runtime.streaming import image_decoders
from raycap.storage import Location
from raycap.storage.lock import local_copy
from raycap.text.decompose import decompose
from raycap.text.distill import Example, label_with_teacher
from raycap.text.parsers import Parser
from raycap.text.tokens import tokenize

_PIXELS_PER_THREAD = 4 * 224 * 224
_MAX_BATCH = 128


@dataclass(frozen=True)
class ShardJob:
    shard: Shard
    files: ShardFiles
    labels: Location | None = None  # A teacher's parses of the shard's first captions.
    thumbnails: Location | None = None  # For finding copies. Indexing makes those that are missing.


def run_jobs(
    name: str, jobs: list[ShardJob], steps: list[ActorStep], cluster: Cluster, whole: bool = True
) -> None:
    """Progress is in images if the actors read `whole` shards, and their sizes are known."""
    cluster.require_shared(jobs[0].shard.location)
    counted = whole and all(job.shard.samples for job in jobs)
    total = sum(job.shard.samples or 0 for job in jobs) if counted else len(jobs)
    with Progress(name, total, "images" if counted else "shards") as progress:
        for job in cluster.actors(name, jobs, *steps):
            progress.advance(job.shard.samples if counted else 1)


class LabelCaptions:
    """Stores a teacher's parses of a shard's first `count` captions."""

    def __init__(self, load: Callable[[], Parser], level: str, count: int) -> None:
        self.teacher, self.level, self.count = load(), level, count

    def __call__(self, job: ShardJob) -> ShardJob:
        assert job.labels
        captions = (
            (str(sample.entry.image_id), tokenize(text))
            for sample in _samples(job.shard)
            for text in sentences_to_parse(sample.entry, self.level)
        )
        examples = list(label_with_teacher(self.teacher, itertools.islice(captions, self.count)))
        write_stored(job.labels, {"examples": examples}, indent=None)
        return job


def read_labels(file: Location) -> list[Example]:
    return [
        Example(image, tokens, words, [(start, end) for start, end in phrases])
        for image, tokens, words, phrases in read_stored(file)["examples"]
    ]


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
    """A shard is read and decoded while it is encoded, so that a GPU need not wait."""

    def __init__(self, load: Callable[[], Any], pool: Pool) -> None:
        # Imported here, so that parser actors start without torch.
        from raycap.models.devices import setup_device

        keep_freed_memory()
        self.encoder = load().to_inference(setup_device(pool.gpus > 0, pool.threads))
        self.shape = self.encoder.shape()
        # On a CPU, small batches keep the activations in its caches.
        per_thread = max(_PIXELS_PER_THREAD // self.encoder.config.size**2, 1)
        self.batch_size = _MAX_BATCH if pool.gpus else min(per_thread * pool.threads, _MAX_BATCH)
        self.decoders = image_decoders(pool, self.encoder.config.size)
        self.device_in_use = threading.Lock()

    def __call__(self, job: ShardJob) -> ShardJob:
        if not job.files.features.exists():
            problems: list[Problem] = []
            rows = self._encode(job, problems)
            write_features(job.files.features, rows, self.shape, problems)
        return job

    def _encode(self, job: ShardJob, problems: list[Problem]) -> Iterator[tuple[str, np.ndarray]]:
        """The features of the usable images, by their keys. The others are added to `problems`."""
        target = job.thumbnails if job.thumbnails and not job.thumbnails.exists() else None
        decode = partial(with_thumbnail, self.encoder.transform, wanted=bool(target))
        files = ((sample.key, sample.image) for sample in _samples(job.shard))
        thumbnails: dict[str, bytes] = {}
        for batch in self.decoders.batches(decode, files, self.batch_size):
            problems += [Problem(key, str(x)) for key, x in batch if isinstance(x, BadSample)]
            if usable := {key: x for key, x in batch if not isinstance(x, BadSample)}:
                thumbnails.update((key, small) for key, (_, small) in usable.items())
                with self.device_in_use:
                    features = self.encoder.encode([pixels for pixels, _ in usable.values()])
                yield from zip(usable, features, strict=True)
        if target:
            write_thumbnails(target, thumbnails)


class ScoreCaptions:
    """Scores all of a shard's captions, so that other splits or shares need no new scores."""

    def __init__(self, model: Location, key: str, level: str, out: Location, pool: Pool) -> None:
        from raycap.models.devices import setup_device
        from raycap.models.vision.siglip import SiglipScorer

        device = setup_device(pool.gpus > 0, pool.threads)
        self.scorer = SiglipScorer(local_copy(model, key), device)
        self.decoders = image_decoders(pool, self.scorer.size)
        self.texts_of = partial(texts_at, level=level)
        self.out = out

    def __call__(self, job: ShardJob) -> ShardJob:
        target = self.out / job.files.captions.name
        if not target.exists():
            scored = self.scorer.score(read_shard(job.shard), self.texts_of, self.decoders)
            usable = (item for item in scored if not isinstance(item, Problem))
            write_cosines(target, {sample.key: cosines for sample, cosines in usable})
        return job


def _samples(shard: Shard) -> Iterator[Sample]:
    return (item for item in read_shard(shard) if isinstance(item, Sample))
