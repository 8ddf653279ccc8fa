"""`text.distill`: a slow parser parses a sample, and a chunker trained on that parses the rest."""

import hashlib
import itertools
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from raycap.config import TextConfig
from raycap.data.samples import Sample, sentences_to_parse
from raycap.data.shards import Shard, read_shard
from raycap.progress import Progress, say
from raycap.runtime import ActorStep, Cluster
from raycap.storage import Location, fingerprint, thread_map
from raycap.text.chunker import write_model
from raycap.text.distill import Example, label_with_teacher, train_and_measure
from raycap.text.parsers import Parser, load_parser, parser_identity
from raycap.text.tokens import tokenize

FORMAT_VERSION = 1
# Fewer would not repay opening the shard, and more would sample fewer shards.
_CAPTIONS_A_SHARD = 128


@dataclass(frozen=True)
class LabelTask:
    """The first captions of one shard, and the file for the teacher's parses of them."""

    shard: Shard
    captions: int
    file: Location


@dataclass(frozen=True)
class Distillation:
    folder: Location
    tasks: list[LabelTask]

    @classmethod
    def plan(cls, shards: list[Shard], text: TextConfig, level: str, cache: Location) -> Self:
        assert text.distill
        pool = [shard for shard in shards if shard.split not in ("val", "test")] or shards
        count = min(len(pool), -(-text.distill // _CAPTIONS_A_SHARD))
        chosen = [pool[number * len(pool) // count] for number in range(count)]
        teacher, share = parser_identity(*text.parser_arguments), -(-text.distill // count)
        names = thread_map(Shard.identity, chosen)
        folder = cache / "chunkers" / fingerprint(FORMAT_VERSION, teacher, names, share, level)
        files = [folder / "lessons" / f"{name}.json" for name in names]
        return cls(folder, list(map(LabelTask, chosen, itertools.repeat(share), files)))

    @property
    def chunker(self) -> Location:
        return self.folder / "model" / "distilled.chunker"

    @property
    def agreement(self) -> Location:
        """Written last."""
        return self.folder / "agreement.json"

    def run(self, text: TextConfig, level: str, cluster: Cluster) -> None:
        capacity = cluster.start()
        done = set((self.folder / "lessons").children())
        if pending := [task for task in self.tasks if task.file not in done]:
            cluster.require_shared(pending[0].shard.location)
            pool = capacity.pool(cluster.resources.parsers, len(pending), threaded=False)
            say(f"distill: parsing up to {text.distill:,} captions with {text.parser} on {pool}")
            step = ActorStep(partial(LabelCaptions, *parser_arguments(text), level), pool)
            with Progress("distill", len(pending), "shards") as progress:
                for _ in cluster.actors("distill", pending, step):
                    progress.advance()
        say("distill: training the chunker")
        (figures,) = cluster.tasks("train-chunker", [self], lambda work: [work._train()])
        header = {"format_version": FORMAT_VERSION, "teacher": text.parser}
        self.agreement.write_json(header | figures)

    def report(self) -> str:
        found = self.agreement.read_versioned(FORMAT_VERSION)
        return (
            f"distill: the chunker decomposes {found['exact_decomposition']:.1%} of "
            f"{found['held_out_captions']:,} held-out captions exactly as {found['teacher']} does"
        )

    def _train(self) -> dict[str, float]:
        examples = [example for task in self.tasks for example in read_labels(task.file)]
        model, figures = train_and_measure(examples, "The sample of text.distill")
        with tempfile.TemporaryDirectory() as staging:
            write_model(model, Path(staging, self.chunker.name))
            Location(staging).copy_folder(self.chunker.parent)
        return figures


class LabelCaptions:
    def __init__(self, name: str, model: str | None, language: str, level: str) -> None:
        self.teacher, self.level = load_parser(name, model, language), level

    def __call__(self, task: LabelTask) -> None:
        samples = (item for item in read_shard(task.shard) if isinstance(item, Sample))
        captions = (
            (str(sample.entry.image_id), tokenize(text))
            for sample in samples
            for text in sentences_to_parse(sample.entry, self.level)
        )
        examples = list(label_with_teacher(self.teacher, itertools.islice(captions, task.captions)))
        task.file.write_json({"format_version": FORMAT_VERSION, "examples": examples}, None)


def parser_arguments(text: TextConfig) -> tuple[str, str | None, str]:
    """For `load_parser` in a worker, which has a working folder of its own."""
    return text.parser, text.parser_model and Location.of(text.parser_model).path, text.language


def publish_chunker(file: Location, cache: Location) -> Location:
    """A user's own chunker lies on the driver's disk. Every node can read the cache."""
    content = file.read_bytes()
    shared = cache / "chunkers" / hashlib.sha256(content).hexdigest()[:16] / "own.chunker"
    if not shared.exists():
        shared.write_bytes(content)
    return shared


def load_chunker(chunker: Location) -> Parser:
    with chunker.parent.local_folder() as folder:
        return load_parser("chunker", str(folder / chunker.name))


def read_labels(file: Location) -> list[Example]:
    rows = file.read_versioned(FORMAT_VERSION)["examples"]
    return [
        Example(image, tokens, words, [(start, end) for start, end in phrases])
        for image, tokens, words, phrases in rows
    ]
