"""Timing `ingest` and `prepare`: their own code runs on a sample, in a cache of its own.

The sample's shards double in size, and each actor stops after some seconds. So an encoder that
takes seconds an image and one that takes a millisecond are both timed in the same short while.
"""

import itertools
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from raycap.config import Config, DataConfig
from raycap.data import images
from raycap.data.cache import DatasetIndex
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Sample
from raycap.data.shards import Shard
from raycap.data.shards.shard import write_shard
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.runtime import ActorStep, Cluster, Pool
from raycap.stages.prepare.actors import ShardJob
from raycap.stages.prepare.indexing import write_index
from raycap.stages.prepare.plan import plan_prepare
from raycap.stages.prepare.shard_store import ShardStore
from raycap.stages.prepare.sources import ensure_shards
from raycap.stages.prepare.steps import actor_steps
from raycap.stages.survey import Survey, read_heads, spread
from raycap.storage import Location

_SECONDS_AN_ACTOR, _SECONDS_TO_WRITE = 10.0, 8.0
# An actor that idles longer between two shards is waiting for the step before it.
_SECONDS_TO_DISPATCH = 0.25
_IMAGES_A_WORKER = {"cpu": 1024, "gpu": 8192}
_SMALLEST_SHARD, _LARGEST_SHARD = 4, 512
_MOST_RENTED_WORKERS = 2
_RUNS_OF_ROWS, _ROWS_A_RUN = 8, 64  # Neighbouring rows, since a Parquet file is read in groups.
_IMAGES_TO_DECODE = 32


def time_ingest(
    table: CaptionTable, config: DataConfig, cache: Location
) -> tuple[float, list[Sample]]:
    """The seconds that the whole table would take, and samples of it."""
    import webdataset  # noqa: F401  Its import would count as the first shard's time.

    names = list(table.records)
    starts = spread(range(0, len(names), _ROWS_A_RUN), _RUNS_OF_ROWS)
    chosen = [name for start in starts for name in names[start : start + _ROWS_A_RUN]]
    records = {x: replace(table.records[x], entry=deepcopy(table.records[x].entry)) for x in chosen}
    some = replace(table, records=records, problems=[], warnings=[])
    lenient = {"val": None, "test": None, "drafts": None, "max_rejected": 1}
    started = time.monotonic()
    shards = ensure_shards(some, ShardStore(cache), config.model_copy(update=lenient)).shards
    seconds = (time.monotonic() - started) * len(names) / len(chosen)
    return seconds, [sample for head in read_heads(shards) for sample in head.samples]


@dataclass(frozen=True)
class PrepareTimes:
    """`start_up` is paid once. The others are the seconds for the whole dataset."""

    start_up: float
    parsing: float
    encoding: dict[str, float]  # By cause.
    indexing: float


def time_prepare(
    samples: list[Sample],
    survey: Survey,
    encoder: Location,
    cache: Location,
    config: Config,
    cluster: "TimingCluster",
) -> tuple[PrepareTimes, DatasetIndex, dict[Location, Shard]]:
    """Also returns the sample as it was prepared, and its shards by their captions file."""
    data = config.data.model_copy(update={"val": None, "test": None, "group": None})
    text = config.text.model_copy(update={"distill": None})
    plan = partial(plan_prepare, encoder=encoder, cache=cache, data=data, text=text)
    plan = partial(plan, model=config.model)
    parse, encode = actor_steps(plan([]), cluster, survey.shards, survey.shards)

    most = _MOST_RENTED_WORKERS if cluster.start().grows else math.inf
    sizes = _shard_sizes(survey, int(min(encode.pool.size, most)), encode.pool)
    work = plan(_write_shards(_usable(samples), sizes, cache / "sample"))
    most = min(most, max(len(work.jobs) // 3, 1))  # Each actor's first shard only warms it up.
    steps = [_timed(step, int(min(step.pool.size, most))) for step in (parse, encode)]
    started = time.monotonic()
    trips = list(cluster.actors("estimate", list(map(_Trip, work.jobs)), *steps))
    elapsed = time.monotonic() - started
    trips = [trip for trip in trips if len(trip.calls) == len(steps)]
    parsed, encoded = ([trip.calls[number] for trip in trips] for number in range(len(steps)))
    busiest = max(
        _seconds_an_image(calls) * sum(call.images for call in calls) / step.pool.size
        for calls, step in zip((parsed, encoded), steps, strict=True)
    )

    shards = [trip.job.shard for trip in trips]
    started, cluster.task_seconds = time.monotonic(), 0.0
    # Its stored copy is of no use, since it names the encoder as if that were in the same cache.
    index = write_index(plan(shards), cluster)
    start_up = max(elapsed - busiest, 0) + time.monotonic() - started
    growth = survey.images / index.size(None)
    indexing = cluster.task_seconds * max(growth - 1, 0) / cluster.start().cpus_per_node

    parsing = _seconds_an_image(parsed) * survey.images / parse.pool.size
    transform = model_class(config.model).encoder_class.load(encoder).transform
    original = survey.heads[0].shard if survey.heads else work.jobs[-1].shard
    causes = _causes(_seconds_an_image(encoded), original, transform, encode)
    encoding = {x: each * survey.images / encode.pool.size for x, each in causes.items()}
    by_captions = {x.captions: shard for x, shard in zip(index.shards, shards, strict=True)}
    return PrepareTimes(start_up, parsing, encoding, indexing), index, by_captions


def _shard_sizes(survey: Survey, workers: int, pool: Pool) -> Iterator[int]:
    """For each worker they double, up to the size of the data's own shards."""
    largest = min(math.ceil(survey.images / survey.shards), _LARGEST_SHARD)
    left = min(survey.images, workers * _IMAGES_A_WORKER["gpu" if pool.gpus else "cpu"])
    size = _SMALLEST_SHARD
    while left > 0:
        yield from [size] * workers
        left -= size * workers
        size = max(min(2 * size, largest), _SMALLEST_SHARD)


def _usable(samples: list[Sample]) -> Iterator[Sample]:
    for sample in samples:
        try:
            images.check(sample.image)
            yield sample
        except BadSample:
            continue


def _write_shards(samples: Iterable[Sample], sizes: Iterable[int], out: Location) -> list[Shard]:
    """Samples come again, under new keys, if there are too few."""
    keyed = (replace(x, key=f"{n:06}") for n, x in enumerate(itertools.cycle(samples)))
    shards, deadline = [], time.monotonic() + _SECONDS_TO_WRITE
    for number, size in enumerate(sizes):
        if not (some := list(itertools.islice(keyed, size))):
            raise RaycapError("None of the sampled images is usable. `raycap inspect` says why.")
        shards.append(write_shard(out / f"{number:06}.tar", "train", some))
        if time.monotonic() > deadline:
            break
    return shards


@dataclass(frozen=True)
class _Call:
    """An actor's work on one shard, by that actor's clock."""

    actor: str
    images: int
    start: float
    end: float


@dataclass
class _Trip:
    """A shard on its way through the steps. One that an actor had no time for lacks a call."""

    job: ShardJob
    calls: list[_Call] = field(default_factory=list)


class Stopwatch:
    """An actor that times another, and passes over the shards that would take it too long."""

    def __init__(self, build: Callable[[], Callable[[ShardJob], object]]) -> None:
        self.work, self.name = build(), os.urandom(8).hex()
        self.calls: list[_Call] = []

    def __call__(self, trip: _Trip) -> _Trip:
        start, images = time.monotonic(), trip.job.shard.samples or 0
        if warm := self.calls[1:]:
            expected = images * (warm[-1].end - warm[-1].start) / warm[-1].images
            if start - warm[0].start + expected / 2 > _SECONDS_AN_ACTOR:
                return trip
        self.work(trip.job)
        self.calls.append(call := _Call(self.name, images, start, time.monotonic()))
        return _Trip(trip.job, [*trip.calls, call])


def _timed(step: ActorStep, size: int) -> ActorStep:
    return replace(step, build=partial(Stopwatch, step.build), pool=replace(step.pool, size=size))


def _seconds_an_image(calls: list[_Call]) -> float:
    """For one actor. Calls may overlap, and each actor's first is left out if there are others."""
    by_actor = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.end):
        by_actor[call.actor].append(call)
    pairs = [pair for some in by_actor.values() for pair in itertools.pairwise(some)]
    if not pairs:
        return sum(x.end - x.start for x in calls) / sum(x.images for x in calls)
    seconds = sum(x.end - max(before.end, x.start - _SECONDS_TO_DISPATCH) for before, x in pairs)
    return seconds / sum(x.images for _, x in pairs)


def _causes(
    seconds: float, shard: Shard, transform: Callable[[bytes], object], step: ActorStep
) -> dict[str, float]:
    """Divides an encoder actor's seconds for an image among reading, decoding and the network."""
    started, pool = time.monotonic(), step.pool
    samples = read_heads([shard])[0].samples
    reading = (time.monotonic() - started) / max(len(samples), 1) / step.at_once
    # The actors read copies. Reading overlaps with the rest, so it counts only if it is slower.
    if reading > seconds:
        return {"reading": reading}
    files = [x.image for x in _usable(spread(samples, _IMAGES_TO_DECODE))]
    started = time.monotonic()
    for file in files:
        transform(file)
    decoders = pool.image_decoders.size if pool.image_decoders else pool.threads
    decoding = min((time.monotonic() - started) / max(len(files), 1) / decoders, seconds)
    return {"decoding images": decoding, "the encoder": seconds - decoding}


class TimingCluster(Cluster):
    """It adds up the seconds of tasks. Each counts as the median, as a process's first is slow."""

    task_seconds = 0.0

    def tasks(
        self, name: str, items: Sequence[Any], work: Callable[[Any], Iterable[Any]]
    ) -> Iterator[Any]:
        def timed(item: Any) -> list[tuple[list[Any], float]]:
            started = time.monotonic()
            return [(list(work(item)), time.monotonic() - started)]

        done = list(super().tasks(name, items, timed))
        self.task_seconds += len(done) * statistics.median_low([x for _, x in done] or [0])
        return (result for results, _ in done for result in results)
