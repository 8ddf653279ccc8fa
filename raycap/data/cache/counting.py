"""What the index needs of one shard: what decides its images' splits, and its training words.

Both are read as columns, with no Python object for each sample. Words are counted only once the
splits are known, since only the training split may count.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raycap.data.cache.files import CAPTIONS_SCHEMA, ShardReader
from raycap.data.samples import DROPPED, Problem
from raycap.data.splits import LETTERS, UNGROUPED, among, letters
from raycap.storage import stable_hash
from raycap.text.decompose import FULL_STOP
from raycap.text.style import align, count_forms, starts_sentence
from raycap.text.tokens import normalise

WORD_KINDS = ("skeleton", "attributes", "tags", "forms")  # Forms are words as they were written.
WordCounts = dict[str, Counter[str]]


@dataclass(frozen=True)
class ShardRows:
    """A shard's images, in the order of their features."""

    block_sizes: list[int]
    stated: np.ndarray  # The letters of the splits that the data states.
    hashes: np.ndarray  # As `Entry.split_hash` gives them.
    problems: list[Problem]
    other_level: int

    def by_block(self, splits: np.ndarray) -> list[str]:
        text, ends = splits.tobytes().decode(), itertools.accumulate(self.block_sizes, initial=0)
        return [text[start:end] for start, end in itertools.pairwise(ends)]


def read_rows(reader: ShardReader, group: str | None) -> tuple[ShardRows, pa.Array]:
    """The shard's rows, and their keys."""
    sizes, table = _read_all(reader, ["key", "split", "fields" if group else "file_name"])
    stated = letters(table["split"].to_pylist()).copy()
    keys, problems = table["key"].combine_chunks(), reader.problems()
    names = table[2].to_pylist()
    if group:
        names = [json.loads(fields).get(group) for fields in names]
        lacking = np.array([name is None for name in names], bool) & ~among(stated, DROPPED)
        stated[lacking] = LETTERS[UNGROUPED]
        cause = f"has no field '{group}' (data.group)"
        problems += [Problem(key, cause) for key in keys.filter(lacking).to_pylist()]
    hashes = np.fromiter(map(stable_hash, map(str, names)), np.int64)
    return ShardRows(sizes, stated, hashes, problems, reader.rows_of_other_level()), keys


def count_words(reader: ShardReader, splits: np.ndarray) -> WordCounts:
    """The words of the training images, for each of `WORD_KINDS`."""
    _, table = _read_all(reader, ["skeletons", "attributes", "tags", "captions"])
    *words, texts = map(_leaves, table.filter(among(splits, "train")).columns)
    skeleton, attributes, tags = map(_counts, words)
    del skeleton[FULL_STOP]
    forms = _count_forms(texts.to_pylist())
    return dict(zip(WORD_KINDS, (skeleton, attributes, tags, forms), strict=True))


def sum_words(parts: Iterable[WordCounts]) -> WordCounts:
    totals = {kind: Counter[str]() for kind in WORD_KINDS}
    for part in parts:
        for kind, total in totals.items():
            total.update(part[kind])
    return totals


def captions_among(table: pa.Table, wanted: pa.Array) -> set[str]:
    """Those of `wanted` that are a caption in the table, as written or in normalised words.

    Spaces do not count, as a model writes "A dog runs." where its data has "A dog runs .".
    """
    skeletons = pc.list_flatten(table["skeletons"]).combine_chunks()
    attributes = pc.list_flatten(pc.list_flatten(table["attributes"])).combine_chunks()
    phrases = pc.binary_join_element_wise(pc.binary_join(attributes, " "), skeletons.flatten(), " ")
    starts = np.cumsum([0, *skeletons.value_lengths().tolist()], dtype=np.int32)
    merged = pc.binary_join(pa.ListArray.from_arrays(starts, phrases), " ")
    texts = pa.chunked_array([merged, *_leaves(table["captions"]).chunks])
    known, asked = (pc.replace_substring(x, " ", "") for x in (texts, wanted))
    return set(wanted.filter(pc.is_in(asked, known)).to_pylist())


def _read_all(reader: ShardReader, columns: list[str]) -> tuple[list[int], pa.Table]:
    """The size of each block, and those columns for the images of all blocks."""
    blocks = [reader.read_table(block).select(columns) for block in reader.blocks]
    empty = CAPTIONS_SCHEMA.empty_table().select(columns)
    return list(map(len, blocks)), pa.concat_tables(blocks or [empty])


def _leaves(column: pa.ChunkedArray) -> pa.ChunkedArray:
    while pa.types.is_list(column.type):
        column = pc.list_flatten(column)
    return column


def _counts(words: pa.ChunkedArray) -> Counter[str]:
    values, counts = pc.value_counts(words).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def _count_forms(texts: list[str]) -> Counter[str]:
    """`count_forms` of the texts. Words never span a space, so equal pieces are aligned once."""
    text = "\n".join(["", *texts]).replace("\n", " . ")
    split = pc.utf8_split_whitespace(pa.array([text], pa.large_string()))
    encoded = split.flatten().dictionary_encode()
    pieces, numbers = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    stops = np.array(list(map(_ends_sentence, pieces)), float)
    numbers = numbers[~np.isnan(stops)[numbers]]
    is_first = stops[numbers[:-1]] == 1
    counts = Counter[str]()
    for first in (True, False):
        uses = np.bincount(numbers[1:][is_first == first]).tolist()
        for piece, count in itertools.compress(zip(pieces, uses, strict=False), uses):
            for form in _forms(piece, first):
                counts[form] += count
    return counts


@lru_cache(maxsize=1 << 16)
def _ends_sentence(piece: str) -> bool | None:
    """Whether a sentence starts after this piece. None for a mark that changes nothing."""
    words = ["a", *normalise(piece), "a"]
    found = align(f"a {piece} a", words)
    if found and starts_sentence(found.gaps, len(words) - 1):
        return True
    return False if len(words) > 2 else None


@lru_cache(maxsize=1 << 16)
def _forms(piece: str, is_first: bool) -> tuple[str, ...]:
    text = f"a. {piece}" if is_first else f"a {piece}"
    forms = count_forms([align(text, ["a", *normalise(piece)])]) - Counter(a=1)
    return tuple(forms.elements())
