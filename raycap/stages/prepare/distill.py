"""`text.distill`: a slow parser parses a sample, and a chunker trained on that parses the rest."""

import contextlib
import hashlib
import math
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from raycap.config import TextConfig
from raycap.data.shards import Shard
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.progress import say
from raycap.runs import RunFolder
from raycap.runtime import ActorStep, Cluster
from raycap.stages.prepare.actors import LabelCaptions, ShardJob, read_labels, run_jobs
from raycap.storage import Location, fingerprint
from raycap.storage.lock import missing_files
from raycap.text.chunker import write_model
from raycap.text.distill import train_and_measure
from raycap.text.parsers import Parser, load_parser, parser_identity

_KEY_VERSION = 1
# Fewer would not repay opening the shard, and more would sample fewer shards.
_CAPTIONS_PER_SHARD = 128


@dataclass(frozen=True)
class TeacherSample:
    """What a chunker is trained on."""

    settings: str  # A fingerprint of the teacher, the level and text.distill.
    shards: list[str]  # Their identities.
    captions_per_shard: int
    drawn_from: int  # How many shards there were.

    def suits(self, settings: str, pool: Collection[str]) -> bool:
        """Whether the data is still much what it was: it has kept half, and at most doubled."""
        kept = sum(name in pool for name in self.shards)
        is_alike = 2 * kept >= len(self.shards) and len(pool) <= 2 * self.drawn_from
        return settings == self.settings and is_alike


@dataclass(frozen=True)
class Distillation:
    folder: Location
    labels: dict[Shard, Location]  # The sampled shards, and the files for the teacher's parses.
    sample: TeacherSample

    @classmethod
    def plan(
        cls,
        shards: dict[str, Shard],
        text: TextConfig,
        level: str,
        cleaned: list[int],
        cache: Location,
        resumed: RunFolder | None = None,
    ) -> Self:
        """A new chunker would parse all shards again, so a new run takes a cached one that suits.

        `shards` are by their identities. `cleaned` has the version of any cleaning.
        """
        assert text.distill
        teacher = parser_identity(*text.parser_arguments)
        pool = [x for x, shard in shards.items() if shard.split not in ("val", "test")] or [*shards]
        count = min(len(pool), math.ceil(text.distill / _CAPTIONS_PER_SHARD))
        chosen = [pool[number * len(pool) // count] for number in range(count)]
        settings = fingerprint(teacher, level, text.distill, *cleaned)
        sample = TeacherSample(settings, chosen, math.ceil(text.distill / count), len(pool))
        if not resumed:
            names = set(pool)
            sample = next((x for x in _cached_samples(cache) if x.suits(settings, names)), sample)
        elif recorded := resumed.chunker_sample():
            sample = TeacherSample(**recorded)
        lessons = sample.shards, sample.captions_per_shard, level, *cleaned
        folder = cache / "chunkers" / fingerprint(_KEY_VERSION, teacher, *lessons)
        present = [name for name in sample.shards if name in shards]
        return cls(folder, {shards[x]: folder / "lessons" / f"{x}.json" for x in present}, sample)

    @property
    def chunker(self) -> Location:
        return self.folder / "model" / "distilled.chunker"

    @property
    def agreement(self) -> Location:
        """How often the chunker agrees with its teacher. This file is written last."""
        return self.folder / "agreement.json"

    def run(self, jobs: list[ShardJob], text: TextConfig, level: str, cluster: Cluster) -> None:
        if len(self.labels) < len(self.sample.shards):
            raise RaycapError(
                f"{self.folder}: the cache has lost this run's chunker, and the data has lost "
                "shards that it was trained on. Start the run anew with --overwrite."
            )
        capacity = cluster.start()
        unlabelled = missing_files(self.labels.values())
        if pending := [job for job in jobs if job.labels in unlabelled]:
            pool = capacity.pool(cluster.resources.parsers, len(pending), threaded=False)
            say(f"distill: parsing up to {text.distill:,} captions with {text.parser} on {pool}")
            share = self.sample.captions_per_shard
            build = partial(LabelCaptions, parser_loader(text), level, share)
            run_jobs("distill", pending, [ActorStep(build, pool)], cluster, whole=False)
        say("distill: training the chunker")
        (figures,) = cluster.tasks("train-chunker", [self], lambda work: [work._train()])
        write_stored(
            self.agreement, {"teacher": text.parser, "sample": vars(self.sample)} | figures
        )

    def report(self) -> str:
        found = read_stored(self.agreement)
        return (
            f"distill: the chunker decomposes {found['exact_decomposition']:.1%} of "
            f"{found['held_out_captions']:,} held-out captions exactly as {found['teacher']} does"
        )

    def _train(self) -> dict[str, float]:
        examples = [example for file in self.labels.values() for example in read_labels(file)]
        model, figures = train_and_measure(examples, "The sample of text.distill")
        with tempfile.TemporaryDirectory() as staging:
            write_model(model, Path(staging, self.chunker.name))
            Location(staging).copy_folder(self.chunker.parent)
        return figures


def _cached_samples(cache: Location) -> Iterator[TeacherSample]:
    """The samples of the finished chunkers, in a fixed order."""
    for folder in (cache / "chunkers").children():
        with contextlib.suppress(RaycapError, KeyError):  # Unfinished, or a user's own.
            yield TeacherSample(**read_stored(folder / "agreement.json")["sample"])


def parser_loader(text: TextConfig) -> Callable[[], Parser]:
    """Loads the configured parser in a worker, whose working folder is not the driver's."""
    model = text.parser_model and Location.of(text.parser_model).path
    return partial(load_parser, text.parser, model, text.language)


def publish_chunker(file: Location, cache: Location) -> Location:
    """Copy a user's chunker from the driver's disk to the cache, which every node can read."""
    content = file.read_bytes()
    shared = cache / "chunkers" / hashlib.sha256(content).hexdigest()[:16] / "own.chunker"
    if not shared.exists():
        shared.write_bytes(content)
    return shared


def load_chunker(chunker: Location) -> Parser:
    with chunker.parent.local_folder() as folder:
        return load_parser("chunker", str(folder / chunker.name))
