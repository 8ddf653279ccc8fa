"""The index of a prepared dataset, and the blocks in which later stages read it.

It has a letter for each image's split, and the words of the training split. Held-out images that
lie scattered are copied together, since a block is read whole.
"""

import io
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from raycap.data.cache.counting import count_words, read_rows, sum_words
from raycap.data.cache.files import (
    BLOCK_ROWS,
    CachedSample,
    ShardFiles,
    ShardReader,
    write_captions,
    write_features,
)
from raycap.data.samples import Problem
from raycap.data.splits import LETTERS, NAMES, UNGROUPED, CopyCounts, SplitRule
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.storage import Location, thread_map
from raycap.text.decompose import ParsedCaption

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
    letters: str  # The split of each image of the row group.

    @property
    def rows(self) -> np.ndarray:
        """The positions in the row group of the split's first `count` images."""
        splits = np.frombuffer(self.letters.encode(), "S1")
        is_ours = splits == LETTERS[self.split] if self.split else splits != LETTERS[UNGROUPED]
        return np.flatnonzero(is_ours)[: self.count]

    def read(self, reader: ShardReader | None = None) -> Samples:
        """Blocks of one shard can share a `reader`."""
        reader = reader or ShardReader(self.files)
        return Samples(self.read_parsed(reader), reader.read_features(self.number)[self.rows])

    def read_parsed(self, reader: ShardReader | None = None) -> list[CachedSample]:
        """Read the images' captions without their features."""
        reader = reader or ShardReader(self.files)
        if len(reader.keys(self.number)) != len(self.letters):
            raise RaycapError(f"{self.files.features}: holds other images than when indexed.")
        return reader.read_parsed(self.number, self.rows)


@dataclass
class DatasetIndex:
    key: str
    shards: list[ShardFiles]
    counts: list[list[dict[str, int]]]  # [shard][block][split]
    rule: SplitRule  # It gives the splits of an index that has no `letters`.
    group: str | None
    encoder: Location
    shape: tuple[int, int]
    # In the training split: of each part, of tags, and of `forms`, which an older index lacks.
    word_counts: dict[str, dict[str, int]]
    problems: list[Problem]
    other_level: int = 0  # How many images lack the model's level of text.
    letters: list[list[str]] | None = None  # [shard][block] Each image's split.
    copies: CopyCounts = field(default_factory=CopyCounts)

    @classmethod
    def of(
        cls,
        key: str,
        shards: list[ShardFiles],
        encoder: Location,
        shape: tuple[int, int],
        letters: list[list[str]] | None = None,
    ) -> Self:
        """An index that this process makes, by default with the splits that the files state."""
        letters = letters or [letters_by_rule(files, SplitRule(), None) for files in shards]
        counted = map(count_words, map(ShardReader, shards), map(joined, letters))
        words = {kind: dict(counts) for kind, counts in sum_words(counted).items()}
        counts = count_splits(letters)
        return cls(key, shards, counts, SplitRule(), None, encoder, shape, words, [], 0, letters)

    def all_letters(self) -> list[list[str]]:
        if self.letters is None:
            by_rule = partial(letters_by_rule, rule=self.rule, group=self.group)
            self.letters = thread_map(by_rule, self.shards)
        return self.letters

    def blocks(self, split: str | None) -> list[Block]:
        found = []
        for files, shard, letters in zip(self.shards, self.counts, self.all_letters(), strict=True):
            for number, counts in enumerate(shard):
                if count := _size(counts, split):
                    found.append(Block(files, number, split, count, letters[number]))
        return found

    def with_splits(self, splits: np.ndarray) -> Self:
        """The same images in other splits: a letter for each, through all shards and blocks."""
        text = io.StringIO(splits.tobytes().decode())
        letters = [[text.read(len(block)) for block in shard] for shard in self.all_letters()]
        return replace(self, letters=letters, counts=count_splits(letters))

    def size(self, split: str | None) -> int:
        return sum(_size(counts, split) for shard in self.counts for counts in shard)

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
            "copies": asdict(self.copies),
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
        stored["copies"] = CopyCounts(**stored.get("copies", {}))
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


def letters_by_rule(files: ShardFiles, rule: SplitRule, group: str | None) -> list[str]:
    rows, _ = read_rows(ShardReader(files), group)
    return rows.by_block(rule.apply(rows.stated, rows.hashes))


def joined(blocks: list[str]) -> np.ndarray:
    """The letters of a shard's blocks as one array."""
    return np.frombuffer("".join(blocks).encode(), "S1")


def count_splits(letters: list[list[str]]) -> list[list[dict[str, int]]]:
    names = {letter.decode(): str(name) for letter, name in NAMES.items() if name != UNGROUPED}
    return [
        [{name: block.count(x) for x, name in names.items() if x in block} for block in shard]
        for shard in letters
    ]


def _size(counts: dict[str, int], split: str | None) -> int:
    return sum(counts.values()) if split is None else counts.get(split, 0)


@dataclass(frozen=True)
class Compaction:
    """Scattered images as one new block. 5,000 of three million lie in a third of all blocks."""

    sources: list[Block]
    files: ShardFiles

    @property
    def block(self) -> Block:
        """The images of all sources, in their order."""
        count = sum(source.count for source in self.sources)
        return Block(self.files, 0, None, count, LETTERS[None].decode() * count)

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
