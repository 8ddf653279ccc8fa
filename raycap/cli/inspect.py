"""`raycap inspect`: what raycap sees in a dataset. It writes nothing and starts no Ray."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any, TypeVar

from typer import Option

from raycap.cli.options import Data, DataOptions, Json, SkipDamaged
from raycap.cli.output import plain, print_json
from raycap.config import DataConfig, TextConfig
from raycap.data import findings
from raycap.data.batching import sample_batches
from raycap.data.duplicates import DuplicateFinder, thumbnail
from raycap.data.readers import open_source
from raycap.data.readers.streaming import check_images, split_records
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import ReadStats
from raycap.data.review import HOW_TO_APPROVE
from raycap.data.samples import (
    DRAFT,
    SPLITS,
    BadSample,
    Entry,
    Problem,
    Sample,
    cleaning_summary,
    is_rejection,
    warn_problems,
)
from raycap.data.shards import DamagedShard, Shard, read_shard
from raycap.data.shards.shard_set import ShardSet, as_problem, check_size
from raycap.data.splits import LEFT_OUT, CopyCounts, assign_splits, count_groups
from raycap.errors import RaycapError
from raycap.progress import Progress
from raycap.storage import thread_map
from raycap.text.tokens import normalise
from raycap.text.word_counts import coverage, english_warning, unknown_warning

T = TypeVar("T")
QUICK_IMAGES, QUICK_SHARDS = 2000, 8
_BATCH = 256
_MOST_PRINTED = 20


@dataclass(frozen=True)
class Inspection:
    format: str
    entries: list[Entry]  # The usable images, each with its split.
    problems: list[Problem]
    warnings: list[str]
    read_stats: ReadStats
    copies: list[list[Entry]]  # Each picture that is there more than once.
    damage: DamagedShard | None = None  # The error of the first damaged shard.

    def summary(self, text: TextConfig | None = None) -> dict[str, Any]:
        text = text or TextConfig()
        threshold = text.skeleton_threshold
        splits = Counter(entry.split for entry in self.entries)
        lengths, trained, held_out = Counter[int](), Counter[str](), Counter[str]()
        for entry in self.entries:
            for words in map(normalise, entry.captions or entry.paragraphs):
                lengths[len(words)] += 1
                counts = trained if entry.split in ("train", DRAFT) else held_out
                counts.update(words)
        drafts = f"{splits[DRAFT]:,} images are drafts, which are never validated or tested on."
        warnings = [
            f"{drafts} {HOW_TO_APPROVE}" if splits[DRAFT] else None,
            english_warning(trained + held_out),
            None if text.rare_words else unknown_warning(trained, threshold),
        ]
        return {
            "format": self.format,
            "images": len(self.entries),
            "captions": sum(len(entry.captions) for entry in self.entries),
            "paragraphs": sum(len(entry.paragraphs) for entry in self.entries),
            "tagged_images": sum(bool(entry.tags) for entry in self.entries),
            "splits": {x: splits[x] for x in (*SPLITS, DRAFT) if x != DRAFT or splits[x]},
            "account": asdict(self.read_stats),
            "caption_words": findings.length_stats(lengths),
            "vocabulary": coverage(trained, threshold),
            "decompositions": findings.example_parses(self.entries),
            "copies": asdict(count_groups(self.copies)),
            "in_several_splits": findings.in_several_splits(self.copies),
            "problems": list(map(asdict, self.problems)),
            "warnings": [*self.warnings, *filter(None, warnings)],
        }


def inspect(
    data: Data,
    options: DataOptions,
    skip_damaged: SkipDamaged = False,
    as_json: Json = False,
    listing: Annotated[bool, Option("--list", help="List the images, as JSON Lines.")] = False,
    quick: Annotated[bool, Option("--quick", help="Look at a sample only.")] = False,
) -> None:
    """Check a dataset before training.

    Prints its format, splits, caption lengths, vocabulary size, a few parsed captions, and the rows
    and images that cannot be used. It reads every image, unless you give --quick.
    """
    config = options.config(skip_damaged=skip_damaged)
    found = inspect_dataset(data, config.data, quick)
    if listing:
        for entry in found.entries:
            line = {"key": entry.file_name, "split": entry.split, "captions": entry.captions}
            more = {"paragraphs": entry.paragraphs, "tags": entry.tags}
            print_json(line | {name: texts for name, texts in more.items() if texts})
        warn_problems(found.problems, found.warnings)
    elif as_json:
        print_json(found.summary(config.text), indent=1)
    else:
        _print_summary(found.summary(config.text))
    if found.damage:
        raise found.damage
    if not found.entries:
        raise RaycapError(f"{data}: holds no usable sample.")


def inspect_dataset(data: str, config: DataConfig, quick: bool = False) -> Inspection:
    source = open_source(data, config, quick)
    if isinstance(source, CaptionTable):
        return _inspect_table(source, config, quick)
    return _inspect_shards(source, config, quick)


def _inspect_table(table: CaptionTable, config: DataConfig, quick: bool) -> Inspection:
    records = list(table.records.values())
    if table.is_partial:
        table.warnings.append("--quick: the counts are of the beginning of each long caption file.")
    if quick and len(records) > QUICK_IMAGES:
        table.warnings.append(f"--quick: {QUICK_IMAGES:,} of {len(records):,} images were opened.")
        records = _sample_evenly(records, QUICK_IMAGES)
    finder = DuplicateFinder[Entry]()
    check_images(table, records, finder=finder)
    copies = finder.groups()
    entries = [x.entry for x in split_records(table, config, copies) if x.entry.split != LEFT_OUT]
    stats = table.read_stats()
    if excess := stats.limit_error(table.problems, config.max_rejected):
        table.warnings.append(f"A run would stop: {excess}")
    return Inspection(table.format, entries, table.problems, table.warnings, stats, copies)


def _inspect_shards(found: ShardSet, config: DataConfig, quick: bool) -> Inspection:
    shards, warnings = found.shards, list(found.warnings)
    if quick:
        shards = _sample_evenly(shards, QUICK_SHARDS)
        warnings.append(
            f"--quick: the counts are of up to {QUICK_IMAGES:,} samples from the beginnings of "
            f"{len(shards):,} of the {len(found.shards):,} shards."
        )
    entries: list[Entry] = []
    reported, damages, finder = [], [], DuplicateFinder[Entry]()
    limit = QUICK_IMAGES // len(shards) if quick else None
    with Progress("inspect", len(shards), "shards") as progress:
        for shard in shards:
            try:
                # A damaged shard is dropped whole, however much of it could be read.
                items = list(_read(shard, config, limit))
            except DamagedShard as error:
                items = []
                damages.append(error)
            for item in items:
                if isinstance(item, Problem):
                    reported.append(item)
                else:
                    entries.append(item[0])
                    finder.add(*item)
            progress.advance()
    rejects = list(filter(is_rejection, reported))
    warnings += cleaning_summary(reported)
    copies = finder.groups()
    assign_splits(entries, config, copies)
    stats = ReadStats.of_shards(len(entries), rejects, found.missing)
    if excess := stats.limit_error(rejects, config.max_rejected):
        warnings.append(f"A run would stop: {excess}")
    if found.read_stats and not (rejects or damages or quick):
        stats = found.read_stats
    problems = [*found.problems, *map(as_problem, damages), *rejects]
    damage = damages[0] if damages and not config.skip_damaged else None
    entries = [entry for entry in entries if entry.split != LEFT_OUT]
    return Inspection("WebDataset shards", entries, problems, warnings, stats, copies, damage)


def _read(
    shard: Shard, config: DataConfig, limit: int | None
) -> Iterator[tuple[Entry, bytes] | Problem]:
    """Yield (entry, thumbnail) or a Problem."""

    def checked(item: Sample | Problem) -> tuple[Entry, bytes] | Problem:
        if isinstance(item, Problem):
            return item
        try:
            small = thumbnail(item.image)
            item.entry.split_hash(config.group)
        except BadSample as error:
            return Problem(f"{shard.location}: {item.key}", str(error))
        return item.entry, small

    check_size(shard)
    items = itertools.islice(read_shard(shard), limit)
    for batch in sample_batches(items, _BATCH):
        yield from thread_map(checked, batch)


def _sample_evenly(items: list[T], limit: int) -> list[T]:
    count = min(len(items), limit)
    return [items[number * len(items) // count] for number in range(count)]


def _print_summary(summary: dict[str, Any]) -> None:
    print(f"format:   {summary['format']}")
    splits = ", ".join(f"{count:,} {split}" for split, count in summary["splits"].items())
    print(f"images:   {summary['images']:,} ({splits})")
    if summary["copies"]["images"]:
        print(f"copies:   {CopyCounts(**summary['copies'])}")
    print(f"captions: {summary['captions']:,}")
    if summary["paragraphs"] or summary["tagged_images"]:
        also = "{paragraphs:,} paragraphs, {tagged_images:,} images with tags"
        print(f"also:     {also.format(**summary)}")
    lengths = "{min} to {max} words, median {median}, 99% at most {p99}"
    print(f"lengths:  {lengths.format(**summary['caption_words'])}")
    words = (
        "{kept:,} of {words:,} reach the threshold of {threshold}, "
        "and the rarer ones are {unknown_share:.1%} of the training text"
    )
    print(f"words:    {words.format(**summary['vocabulary'])}")
    for number, parse in enumerate(summary["decompositions"]):
        pairs = zip(parse["skeleton"], parse["attributes"], strict=True)
        parts = [f"[{' '.join([*before, word])}]" if before else word for word, before in pairs]
        print(f"{'' if number else 'parses:':10}{plain(' '.join(parts))[:200]}")
    counts = "{read:,} {unit} = {used:,} used + {rejected:,} rejected"
    print(f"read:     {counts.format(**summary['account'])}")
    problems = summary["problems"]
    print(f"problems: {len(problems):,}")
    for problem in problems[:_MOST_PRINTED]:
        print(f"  {plain(problem['where'])}: {plain(problem['cause'])}")
    if len(problems) > _MOST_PRINTED:
        print(f"  and {len(problems) - _MOST_PRINTED:,} more, which --json lists")
    for warning in summary["warnings"]:
        print(f"warning:  {plain(warning)}")
