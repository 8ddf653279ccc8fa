"""What can be known of a dataset before it is prepared: its size, and a sample of its captions.

It reads the beginnings of a few shards, however many there are. From those it estimates the
images in shards that no manifest counts, and the vocabulary of the whole training set.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from raycap.config import Config, DataConfig
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import Entry, Sample, sentences_to_parse, take_parses, texts_at
from raycap.data.shards import DamagedShard, Shard, check_size, read_shard
from raycap.data.splits import make_rule
from raycap.errors import RaycapError
from raycap.stages.prepare.ingest import count_shards
from raycap.stages.prepare.sources import Sources
from raycap.storage import thread_map
from raycap.text.decompose import FULL_STOP, ParsedCaption
from raycap.text.parsers import load_parser

T = TypeVar("T")
# A sample of a source's entries, and its counts of images by the split that they state.
_Drawn = tuple[list[Entry], Counter[str | None]]
_SAMPLE_IMAGES, _SAMPLE_BYTES, _SAMPLE_SHARDS = 2048, 128 << 20, 8
# Nearly all words of a tiny sample are new, which says nothing of a large set's.
_STEEPEST_GROWTH = 0.7


@dataclass(frozen=True)
class Head:
    """The first samples of a shard."""

    shard: Shard
    samples: list[Sample]
    size: int  # The bytes of the shard that they take.
    is_whole: bool


@dataclass
class Survey:
    descriptions: list[str] = field(default_factory=list)  # One for each source.
    shards: int = 0
    shards_in_place: int = 0  # The others are made of tables.
    sizes: Counter[str] = field(default_factory=Counter)  # Images, by split.
    is_estimate: bool = False  # Whether some shards' images had to be estimated.
    heads: list[Head] = field(default_factory=list)  # Of the shards that are read in place.
    captions: list[ParsedCaption] = field(default_factory=list)  # Of a sample of all sources.
    captions_an_image: float = 1.0
    word_counts: dict[str, dict[str, int]] = field(default_factory=dict)  # As an index's.

    @property
    def images(self) -> int:
        return self.sizes.total()


def survey_data(sources: Sources, config: Config) -> Survey:
    survey, stated, drawn = Survey(), Counter[str | None](), []
    for source in sources.all:
        if isinstance(source, CaptionTable):
            entries, sizes = _add_table(survey, source, config.data)
        else:
            entries, sizes = _add_shards(survey, source.shards, config.data)
        if source is sources.drafts:
            survey.descriptions[-1] = sources.drafts_summary
        stated += sizes
        drawn.append((entries, sizes.total()))
    survey.sizes = _carved(stated, config.data)
    # So that each source has its share of the sample.
    share = min(_SAMPLE_IMAGES / max(survey.images, 1), 1)
    entries = [x for some, images in drawn for x in spread(some, math.ceil(share * images))]
    survey.captions = _parsed(entries, config)
    survey.captions_an_image = len(survey.captions) / max(len(entries), 1)
    parts = [caption.parts for caption in survey.captions]
    seen = {
        "skeleton": Counter(word for x in parts for word in x.skeleton if word != FULL_STOP),
        "attributes": Counter(word for x in parts for some in x.attributes for word in some),
    }
    growth = survey.sizes["train"] / max(len(entries), 1)
    survey.word_counts = {part: extrapolate_counts(x, growth) for part, x in seen.items()}
    return survey


def _add_table(survey: Survey, table: CaptionTable, config: DataConfig) -> _Drawn:
    listed = len(table.records)
    survey.shards += count_shards(table, config)
    entries = [record.entry for record in table.records.values()]
    if len(entries) < listed:  # Those that lack data.group's field.
        table.warnings.append(f"An image {table.problems[-1].cause}.")
    if excess := table.read_stats().limit_error(table.problems, config.max_rejected):
        table.warnings.append(f"The run would stop: {excess}")
    survey.descriptions.append(f"{table.format}, {len(entries):,} images, to be written as shards")
    return spread(entries, _SAMPLE_IMAGES), Counter(entry.split for entry in entries)


def _add_shards(survey: Survey, shards: list[Shard], config: DataConfig) -> _Drawn:
    if not config.skip_damaged:
        thread_map(check_size, shards)
    heads = read_heads(shards, config.skip_damaged)
    samples = [sample for head in heads for sample in head.samples]
    images_a_byte = len(samples) / max(sum(head.size for head in heads), 1)
    read_through = {head.shard: len(head.samples) for head in heads if head.is_whole}

    def count(shard: Shard) -> float:
        known = read_through.get(shard, shard.samples)
        survey.is_estimate |= known is None
        return images_a_byte * (shard.location.info().size or 0) if known is None else known

    stated: dict[str | None, float] = {}
    for shard, images in zip(shards, thread_map(count, shards), strict=True):
        stated[shard.split] = stated.get(shard.split, 0) + images
    if None in stated and samples:  # Single samples may state their splits.
        images = stated.pop(None)
        splits = [x.entry.split for head in heads if not head.shard.split for x in head.samples]
        for split, seen in Counter(splits or [None]).items():
            stated[split] = stated.get(split, 0) + images * seen / max(len(splits), 1)
    survey.shards += len(shards)
    survey.shards_in_place += len(shards)
    survey.heads += heads
    survey.descriptions.append(f"{len(shards):,} shards, read in place")
    return [x.entry for x in samples], Counter({split: round(n) for split, n in stated.items()})


def _carved(stated: Counter[str | None], config: DataConfig) -> Counter[str]:
    """The sizes of the splits, once those that the data lacks are taken from its other images."""
    pool = stated[None] + stated["train"]
    rule = make_rule(np.arange(pool), set(stated), config)
    val, test = stated["val"] + max(pool - rule.val_from, 0), stated["test"] + rule.test_below
    return Counter(train=stated.total() - val - test, val=val, test=test)


def read_heads(shards: list[Shard], skip_damaged: bool = False) -> list[Head]:
    """The beginnings of a few shards, at even intervals."""
    chosen = spread(shards, _SAMPLE_SHARDS)

    def read(shard: Shard) -> Head | None:
        try:
            return _head(shard, _SAMPLE_IMAGES // len(chosen), _SAMPLE_BYTES // len(chosen))
        except DamagedShard:
            if not skip_damaged:
                raise
            return None

    if heads := list(filter(None, thread_map(read, chosen))):
        return heads
    if others := [shard for shard in shards if shard not in chosen]:
        return read_heads(others, skip_damaged)
    raise RaycapError(f"{shards[0].location.parent}: every shard is damaged.")


def _head(shard: Shard, most_images: int, most_bytes: int) -> Head:
    samples: list[Sample] = []
    size = 0
    for item in read_shard(shard):
        if not isinstance(item, Sample):
            continue
        if len(samples) >= most_images or size >= most_bytes:
            return Head(shard, samples, size, is_whole=False)
        samples.append(item)
        # A compressed shard gives no offsets, but its size is nearly that of its images.
        size = sum(item.extent) if item.extent else size + len(item.image)
    return Head(shard, samples, shard.location.info().size or 0, is_whole=True)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of the items, at even intervals."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _parsed(entries: list[Entry], config: Config) -> list[ParsedCaption]:
    """The chunker stands in for the slow parsers, whose skeletons are about as long."""
    text, level = config.text, config.model.level
    parser = load_parser("chunker", text.parser_model if text.parser == "chunker" else None)
    parses = iter(parser.parse([x for entry in entries for x in sentences_to_parse(entry, level)]))
    return [
        ParsedCaption(parts, written=written)
        for entry in entries
        for parts, written in zip(
            take_parses(entry, level, parses), texts_at(entry, level), strict=True
        )
    ]


def extrapolate_counts(seen: Counter[str], growth: float) -> dict[str, int]:
    """The counts of words in `growth` times as much text, with stand-ins for those yet unseen.

    By Heaps' law, the number of words grows as the text's length to a power β, and β is the share
    of words that were seen once. The rare words' counts then follow Zipf's law (Karlin 1967).
    """
    counts = {word: math.ceil(count * growth) for word, count in seen.items()}
    once = [word for word, count in seen.items() if count == 1]
    if growth <= 1 or not once:
        return counts
    beta = min(len(once) / len(seen), _STEEPEST_GROWTH)
    words = round(len(seen) * growth**beta)
    rare = once + [f"unseen{number}" for number in range(words - len(seen))]
    for rank, word in enumerate(rare, len(seen) - len(once) + 1):
        zipf = (words / rank / math.gamma(1 - beta)) ** (1 / beta)
        counts[word] = math.ceil(min(zipf, 2 * growth))
    return counts
