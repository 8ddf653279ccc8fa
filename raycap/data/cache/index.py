"""The index of a prepared dataset, and the blocks in which later stages read it.

It has each block's counts by split, and the words of the training split. Tasks gather those for
each shard. Held-out images that lie scattered are copied together, since a block is read whole.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np

from raycap.data.cache.files import (
    BLOCK_ROWS,
    CachedSample,
    ShardFiles,
    ShardReader,
    write_captions,
    write_features,
)
from raycap.data.samples import DROPPED, BadSample, Entry, Problem
from raycap.data.splits import SplitRule
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.storage import Location
from raycap.text.decompose import FULL_STOP, ParsedCaption
from raycap.text.style import align, count_forms

FORMAT_VERSION = 1  # In an index's key.
# Fewer blocks than this are quickly read as they are, and so are fuller ones.
_MIN_BLOCKS_TO_COMPACT = 64
_MAX_IMAGES_PER_SPARSE_BLOCK = BLOCK_ROWS // 4


@dataclass
class Samples:
    """Images with all their captions."""

    parsed: list[CachedSample]
    features: np.ndarray  # fp16 [images, locations, channels], or uint8 pixels yet to be encoded.

    @property
    def captions(self) -> list[list[ParsedCaption]]:
        return [sample.captions for sample in self.parsed]

    def in_batches(self, size: int) -> Iterator["Samples"]:
        for start in range(0, len(self.parsed), size):
            yield Samples(self.parsed[start : start + size], self.features[start : start + size])


@dataclass(frozen=True)
class Block:
    """The images of one split (of all splits, for None) in one row group of one shard."""

    files: ShardFiles
    number: int
    split: str | None
    count: int
    rule: SplitRule
    group: str | None

    def read(self, reader: ShardReader | None = None) -> Samples:
        """Read the first `count` images. Blocks of one shard can share a `reader`."""
        reader = reader or ShardReader(self.files)
        chosen = self._choose(reader)
        return Samples(list(chosen.values()), reader.read_features(self.number)[list(chosen)])

    def read_parsed(self, reader: ShardReader | None = None) -> list[CachedSample]:
        """Read the images' captions without their features."""
        return list(self._choose(reader or ShardReader(self.files)).values())

    def _choose(self, reader: ShardReader) -> dict[int, CachedSample]:
        """This block's images, by their positions in the row group."""
        chosen = [
            (position, sample)
            for position, sample in enumerate(reader.read_parsed(self.number))
            if self.split is None or self.split == _split_of(sample.entry, self.rule, self.group)
        ]
        if len(chosen) < self.count:
            raise RaycapError(f"{self.files.features}: holds fewer images than when indexed.")
        return dict(chosen[: self.count])


@dataclass
class DatasetIndex:
    key: str
    shards: list[ShardFiles]
    counts: list[list[dict[str, int]]]  # [shard][block][split]
    rule: SplitRule
    group: str | None
    encoder: Location
    shape: tuple[int, int]
    # In the training split: of each part, of tags, and of `forms`, which an older index lacks.
    word_counts: dict[str, dict[str, int]]
    problems: list[Problem]
    other_level: int = 0  # How many images lack the model's level of text.

    def blocks(self, split: str | None) -> list[Block]:
        found = []
        for files, shard in zip(self.shards, self.counts, strict=True):
            for number, counts in enumerate(shard):
                count = sum(counts.values()) if split is None else counts.get(split, 0)
                if count:
                    found.append(Block(files, number, split, count, self.rule, self.group))
        return found

    def size(self, split: str | None) -> int:
        return sum(block.count for block in self.blocks(split))

    def all_words(self) -> Counter[str]:
        return Counter(self.word_counts["skeleton"]) + Counter(self.word_counts["attributes"])

    def save(self, cache: Location) -> None:
        # Paths are relative, so that the storage folder can move.
        shards = [
            {name: file.relative_to(cache) for name, file in vars(files).items()}
            for files in self.shards
        ]
        plain = {
            "shards": shards,
            "rule": asdict(self.rule),
            "encoder": self.encoder.relative_to(cache),
            "problems": list(map(asdict, self.problems)),
        }
        write_stored(self.place(cache, self.key), vars(self) | plain)

    @staticmethod
    def place(cache: Location, key: str) -> Location:
        return cache / "datasets" / f"{key}.json"

    @classmethod
    def load(cls, cache: Location, key: str) -> Self:
        stored = read_stored(cls.place(cache, key))
        rows = stored["shards"]
        stored["shards"] = [ShardFiles(cache / x["captions"], cache / x["features"]) for x in rows]
        stored["rule"] = SplitRule(**stored["rule"])
        stored["encoder"] = cache / stored["encoder"]
        stored["shape"] = tuple(stored["shape"])
        stored["problems"] = [Problem(**row) for row in stored["problems"]]
        return cls(**stored)


def with_readers(blocks: Iterable[Block]) -> Iterator[tuple[Block, ShardReader]]:
    """Each block with a reader that it shares with the neighbouring blocks of its shard."""
    for files, neighbours in itertools.groupby(blocks, lambda block: block.files):
        yield from zip(neighbours, itertools.repeat(ShardReader(files)))


def sample_of(blocks: list[Block], images: int) -> Iterator[CachedSample]:
    """About that many images, from blocks at even intervals."""
    stride = math.ceil(sum(block.count for block in blocks) / images)
    for block, reader in with_readers(blocks[::stride]):
        yield from block.read_parsed(reader)


def first_images(blocks: list[Block], limit: int) -> list[Block]:
    """Cut `blocks` down to `limit` images."""
    kept = []
    for block in blocks:
        if limit > 0:
            kept.append(replace(block, count=min(block.count, limit)))
        limit -= block.count
    return kept


def split_hashes(files: ShardFiles, group: str | None) -> tuple[np.ndarray, set[str | None]]:
    """The hashes of the images that validation and test may be carved from, and stated splits."""
    reader = ShardReader(files)
    pool, stated = [], set()
    for entry in (row.entry for block in reader.blocks for row in reader.read_parsed(block)):
        stated.add(entry.split)
        if entry.split in (None, "train"):
            with contextlib.suppress(BadSample):  # `shard_stats` reports it.
                pool.append(entry.split_hash(group))
    return np.array(pool, dtype=np.int64), stated


@dataclass
class ShardStats:
    """What one shard adds to the index."""

    blocks: list[dict[str, int]] = field(default_factory=list)
    skeleton: Counter[str] = field(default_factory=Counter)
    attributes: Counter[str] = field(default_factory=Counter)
    tags: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)  # Words as they were written.
    other_level: int = 0
    problems: list[Problem] = field(default_factory=list)


def shard_stats(files: ShardFiles, rule: SplitRule, group: str | None) -> ShardStats:
    reader = ShardReader(files)
    result = ShardStats(problems=reader.problems(), other_level=reader.rows_of_other_level())
    training = []
    for block in reader.blocks:
        counts = Counter[str]()
        for row in reader.read_parsed(block):
            split = _split_of(row.entry, rule, group)
            if split is None:
                result.problems.append(Problem(row.key, f"has no field '{group}' (data.group)"))
                continue
            counts[split] += 1
            if split == "train":
                training.append(row)
        result.blocks.append(dict(counts))
    captions = [caption for row in training for caption in row.captions]
    result.skeleton.update(word for x in captions for word in x.parts.skeleton if word != FULL_STOP)
    result.attributes.update(word for x in captions for some in x.parts.attributes for word in some)
    result.tags.update(tag for row in training for tag in row.entry.tags)
    result.forms = count_forms(align(x.text, x.parts.words()) for x in captions)
    return result


def _split_of(entry: Entry, rule: SplitRule, group: str | None) -> str | None:
    if entry.split == DROPPED:
        return DROPPED
    try:
        return rule.split_of(entry.split, entry.split_hash(group))
    except BadSample:
        return None


@dataclass(frozen=True)
class Compaction:
    """Scattered images as one new block. 5,000 of three million lie in a third of all blocks."""

    sources: list[Block]
    files: ShardFiles

    @property
    def block(self) -> Block:
        """The images of all sources, in their order."""
        count = sum(source.count for source in self.sources)
        return Block(self.files, 0, None, count, SplitRule(), None)

    def write(self) -> None:
        """Copy the images. The features file comes last, and so marks the copy as complete."""
        read = [source.read(reader) for source, reader in with_readers(self.sources)]
        parsed = (row for some in read for row in some.parsed)
        # Keys are unique only within a shard.
        rows = [replace(row, key=str(number)) for number, row in enumerate(parsed)]
        write_captions(self.files.captions, rows, [])
        grids = (grid for some in read for grid in some.features)
        _, locations, channels = read[0].features.shape
        keyed = ((str(number), grid) for number, grid in enumerate(grids))
        write_features(self.files.features, keyed, (locations, channels), [])


def plan_compaction(index: DatasetIndex, split: str) -> list[Compaction]:
    """The copies that bring a split's images together, or none if they are so already."""
    blocks = index.blocks(split)
    is_sparse = index.size(split) <= _MAX_IMAGES_PER_SPARSE_BLOCK * len(blocks)
    if len(blocks) < _MIN_BLOCKS_TO_COMPACT or not is_sparse:
        return []
    groups: list[list[Block]] = []
    room = 0
    for block in blocks:
        if block.count > room:
            groups.append([])
            room = BLOCK_ROWS
        groups[-1].append(block)
        room -= block.count
    folder = blocks[0].files.features.parent / f"{index.key}-{split}"
    return [
        Compaction(group, ShardFiles(folder / f"{n}.captions.parquet", folder / f"{n}.parquet"))
        for n, group in enumerate(groups)
    ]
