"""A task's images as one Arrow table with a row for each step, and that table's rows as batches.

Python touches single images only when it first tokenises a block. After that, the ids come from
the node's cache, and features are copied once, from a mapped file to their places in the table.
"""

import functools
import hashlib
import itertools
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import pyarrow as pa

from raycap.data.cache import Block, CachedSample, NodeCache
from raycap.data.cache.files import BLOCK_ROWS, ShardReader
from raycap.data.loader.batches import (
    Batch,
    Collator,
    TokenCollator,
    pack_captions,
    unpack_captions,
)
from raycap.data.loader.order import ReadTask
from raycap.data.loader.photos import PixelLoader
from raycap.text.decompose import Decomposition, ParsedCaption

TASK_BYTES = 48 << 20
# The first step waits until this many images are tokenised.
_MAX_TASK_IMAGES = 8192
# NumPy gathers into a temporary array before it scatters. This much stays in the CPU's cache.
_COPY_BYTES = 256 << 10
_PLACEHOLDER = ParsedCaption(Decomposition.flat([""]))
_PHOTO = pa.struct({"key": pa.string(), "extent": pa.list_(pa.int64())})


@dataclass(frozen=True)
class Tokenizer:
    """A function from captions to an Arrow array. A vocabulary is unpickled only if it is used."""

    pickled: bytes
    key: str

    @classmethod
    def of(cls, tokenize: Callable[..., pa.Array]) -> Self:
        pickled = pickle.dumps(tokenize)
        return cls(pickled, hashlib.sha256(pickled).hexdigest())

    def __call__(self, samples: list[CachedSample]) -> pa.Array:
        return _unpickled(self.pickled)([sample.captions for sample in samples])


_unpickled = functools.lru_cache(2)(pickle.loads)


@dataclass(frozen=True)
class TableReader:
    """What a reader runs on each task. With `photos`, tables hold pixels in place of features."""

    tokenizers: dict[str, Tokenizer]  # By the column that each fills.
    shape: tuple[int, ...]  # Of one image's features or pixels.
    dtype: np.dtype
    cache: NodeCache
    photos: PixelLoader | None
    references: bool  # Whether batches keep their captions, for a self-critical reward.

    @classmethod
    def of(
        cls,
        collator: Collator,
        shape: tuple[int, int],
        cache: NodeCache,
        photos: PixelLoader | None = None,
        references: bool = False,
    ) -> Self:
        tokenizers: dict[str, Tokenizer] = {}
        if isinstance(collator, TokenCollator):
            tokenizers["tokens"] = Tokenizer.of(collator.tokenize)
        if references or not tokenizers:
            tokenizers["captions"] = Tokenizer.of(pack_captions)
        blank = photos.blank() if photos else np.zeros(shape, np.float16)
        return cls(tokenizers, blank.shape, blank.dtype, cache, photos, references)

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def task_images(self) -> int:
        # Photos are slow to decode, so short tasks spread better.
        most = BLOCK_ROWS if self.photos else _MAX_TASK_IMAGES
        return min(TASK_BYTES // self.image_bytes, most)

    def __call__(self, task: ReadTask) -> Iterator[pa.Table]:
        edges = np.cumsum([0, *task.sizes()])
        # Arrow's allocator reuses memory, where NumPy's would fault in every page anew.
        buffer = pa.allocate_buffer(edges[-1] * self.image_bytes)
        inputs = np.ndarray((edges[-1], self.image_bytes), np.uint8, buffer)
        columns: dict[str, list[pa.Array]] = {name: [] for name in self.tokenizers}
        order, count = np.empty(edges[-1], np.int64), 0
        for files, selections in itertools.groupby(task.selections(), lambda x: x[0].files):
            reader = ShardReader(files, self.cache)
            for block, rows, places in selections:
                arrays = _BlockArrays(block, reader)
                for name, tokenizer in self.tokenizers.items():
                    columns[name].append(arrays.get(tokenizer.key, tokenizer))
                self._fill(inputs, places, arrays, rows)
                order[places] = count + rows
                count += block.count
        offsets = pa.py_buffer(edges * self.image_bytes)
        steps = len(task.steps)
        table = {"inputs": pa.Array.from_buffers(pa.large_binary(), steps, [None, offsets, buffer])}
        for name, parts in columns.items():
            joined = pa.concat_arrays(parts or [self.tokenizers[name]([])])
            table[name] = pa.LargeListArray.from_arrays(edges, joined.take(order))
        yield pa.table(table)

    def _fill(
        self, inputs: np.ndarray, places: np.ndarray, arrays: "_BlockArrays", rows: np.ndarray
    ) -> None:
        """Put the features or the pixels of those rows of a block into their places."""
        if self.photos:
            photos = arrays.get("photos", _photos).to_pylist()
            extents = {photo["key"]: photo["extent"] for photo in photos}
            place_of = {photos[row]["key"]: place for row, place in zip(rows, places, strict=True)}
            for key, pixels in self.photos.decode(arrays.block, extents, place_of):
                inputs[place_of[key]] = pixels.ravel().view(np.uint8)
            return
        features = arrays.reader.read_features(arrays.block.number)
        stored = features.reshape(len(features), -1).view(np.uint8)
        rows = arrays.block.rows[rows]
        length = max(_COPY_BYTES // self.image_bytes, 1)
        for start in range(0, len(rows), length):
            inputs[places[start : start + length]] = stored[rows[start : start + length]]

    def batches(self, table: pa.Table, collator: Collator) -> Iterator[Batch]:
        """A batch for each row. Its features are a view of the table."""
        shape, dtype = self.shape, self.dtype
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for step, cell in enumerate(columns["inputs"]):
            inputs = np.frombuffer(cell.as_buffer(), dtype).reshape(-1, *shape)
            if not len(inputs):  # With no share of a short batch, a worker still takes the step.
                yield Batch.of(np.zeros((1, *shape), dtype), [[_PLACEHOLDER]], collator, weight=0.0)
                continue
            captions = None
            if "captions" in columns:
                captions = unpack_captions(columns["captions"][step].values)
            kept = captions if self.references else None
            if "tokens" in columns:
                tokens = columns["tokens"][step].values
                collate = cast(TokenCollator, collator).collate
                yield Batch.of(inputs, tokens, collate, references=kept)
            else:
                yield Batch.of(inputs, captions, collator, references=kept)


class _BlockArrays:
    """Arrays with an element for each image of a block, each made once for a node."""

    def __init__(self, block: Block, reader: ShardReader) -> None:
        self.block, self.reader = block, reader

    def get(self, name: str, make: Callable[[list[CachedSample]], pa.Array]) -> pa.Array:
        block = self.block
        key = f"{block.files.captions} {block.files.features} {block.number} {name}"
        key += f" {block.split} {block.count} {block.letters}"
        stored = self.reader.cache.get(key, lambda: _serialized(make(self._samples)))
        # Copied, since a task may have more blocks than a process may have open files.
        return pa.ipc.open_stream(bytes(stored)).read_next_batch().column(0)

    @functools.cached_property
    def _samples(self) -> list[CachedSample]:
        return self.block.read_parsed(self.reader)


def _photos(samples: list[CachedSample]) -> pa.Array:
    return pa.array([(sample.key, sample.extent) for sample in samples], _PHOTO)


def _serialized(array: pa.Array) -> bytes:
    batch, sink = pa.record_batch({"values": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())
