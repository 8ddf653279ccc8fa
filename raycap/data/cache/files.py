"""What `prepare` caches for a shard: a captions file and a features file, matched by key.

A row group of the features file is a block, the unit in which later stages read.
"""

import io
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raycap.data.cache.node import NO_CACHE, NodeCache
from raycap.data.samples import Entry, Problem
from raycap.errors import RaycapError
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption

FORMAT_VERSION = 1
BLOCK_ROWS = 256
# A Parquet page takes 23 to 40 bytes besides its values, so two pages take at least this many.
_TWO_PAGES_OVERHEAD = 46

_WORDS = pa.list_(pa.string())
CAPTIONS_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "image_id": pa.string(),  # JSON, since an id may be a number or text.
        "file_name": pa.string(),
        "split": pa.string(),
        "fields": pa.string(),
        "captions": _WORDS,  # The texts of the level that was parsed.
        "tags": _WORDS,
        "skeletons": pa.list_(_WORDS),
        "attributes": pa.list_(pa.list_(_WORDS)),
        "extent": pa.list_(pa.int64()),
    }
)


@dataclass
class CachedSample:
    key: str
    entry: Entry
    parses: list[Decomposition]
    extent: tuple[int, int] | None = None  # The image's offset and size in an uncompressed shard.

    @property
    def captions(self) -> list[ParsedCaption]:
        pairs = zip(self.parses, self.entry.captions, strict=True)
        return [ParsedCaption(parts, written=text) for parts, text in pairs]


@dataclass(frozen=True)
class ShardFiles:
    captions: Location
    features: Location


class ShardReader:
    """Opens each of a shard's files once, however many blocks are read.

    What it fetches from remote storage, it keeps in `cache`.
    """

    def __init__(self, files: ShardFiles, cache: NodeCache = NO_CACHE) -> None:
        self.files, self.cache = files, cache

    def problems(self) -> list[Problem]:
        """What was rejected, by key within the shard, as the shard may later lie elsewhere."""
        return _read_problems(self._captions) + _read_problems(self._features)

    def rows_of_other_level(self) -> int:
        return int(_read_metadata(self._captions)["other_level"])

    @property
    def blocks(self) -> range:
        return range(self._features.num_row_groups)

    def keys(self, block: int) -> pa.Array:
        """The keys of the images in that block, in the order of their features."""
        return self._column(block, "key")

    def read_table(self, block: int) -> pa.Table:
        """The captions file's rows for the images in that block, in the order of their features."""
        keys = self.keys(block)
        rows = pc.index_in(keys, self._table["key"])
        if rows.null_count:
            raise RaycapError(
                f"{self.files.captions}: lacks the image '{keys.filter(rows.is_null())[0]}' of "
                f"{self.files.features}. Delete both, and `raycap run` makes them again."
            )
        return self._table.take(rows)

    def read_parsed(self, block: int, rows: np.ndarray | None = None) -> list[CachedSample]:
        """The captions of the block's images, or of those at the positions `rows`."""
        table = self.read_table(block)
        return list(map(_from_row, (table if rows is None else table.take(rows)).to_pylist()))

    def read_features(self, block: int) -> np.ndarray:
        """A read-only view of the file where it can be, so that unused rows cost nothing."""
        group = self._features.metadata.row_group(block)
        chunk = group.column(1)
        shape = (group.num_rows, *_read_metadata(self._features)["shape"])
        size = 2 * math.prod(shape)
        overhead = chunk.total_compressed_size - size
        is_plain = chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page
        if is_plain and 0 < overhead < _TWO_PAGES_OVERHEAD:  # One page, which ends with its values.
            values = self.cache.span(self.files.features, chunk.data_page_offset + overhead, size)
        else:
            values = self._column(block, "features").buffers()[1]
        return np.ndarray(shape, np.float16, values)

    def copy_captions(self, target: Location, changed: Mapping[str, CachedSample]) -> None:
        """Copy the captions file, with the rows in `changed` in place of those of the same key."""
        rows = [changed.get(row.key, row) for row in map(_from_row, self._table.to_pylist())]
        write_captions(target, rows, _read_problems(self._captions), self.rows_of_other_level())

    def _column(self, block: int, name: str) -> pa.Array:
        table = self._features.read_row_group(block, columns=[name], use_threads=False)
        return table[name].combine_chunks()

    @cached_property
    def _captions(self) -> pq.ParquetFile:
        # It is always read whole, which is one request.
        place = self.files.captions
        cache = NO_CACHE if place.is_local else self.cache
        return open_parquet(place, pa.BufferReader(cache.get(place.uri, place.read_bytes)))

    @cached_property
    def _features(self) -> pq.ParquetFile:
        place = self.files.features
        if place.is_local:
            return open_parquet(place, place.open())
        file = _RemoteFile(place, self.cache)
        return open_parquet(place, pa.PythonFile(file, "r"), file.footer())

    @cached_property
    def _table(self) -> pa.Table:
        return self._captions.read(use_threads=False)


class _RemoteFile(io.RawIOBase):
    """A remote Parquet file, each of whose parts is fetched once for a node."""

    def __init__(self, place: Location, cache: NodeCache) -> None:
        self.place, self.cache, self.position = place, cache, 0
        self.size = int(bytes(cache.get(f"{place} size", self._fetch_size)))

    def _fetch_size(self) -> bytes:
        with self.place.open() as file:
            return b"%d" % file.size()

    def footer(self) -> pa.NativeFile:
        """Just the file's metadata. pyarrow would fetch 64 KiB of features with it."""
        self.seek(max(self.size - 8, 0))
        end = self.read(8)
        length = int.from_bytes(end[:4], "little")
        self.seek(max(self.size - 8 - length, 0))
        return pa.BufferReader(self.read(length) + end)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        size = min(size, self.size - self.position)
        self.position += size
        return bytes(self.cache.span(self.place, self.position - size, size))


def write_captions(
    target: Location, rows: list[CachedSample], problems: list[Problem], other_level: int = 0
) -> None:
    """`other_level` counts the rows that lack the level, and hold texts of the other."""
    table = pa.Table.from_pylist([_to_row(parsed) for parsed in rows], CAPTIONS_SCHEMA)
    with target.writing() as file, pq.ParquetWriter(file, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(_metadata(problems, other_level=other_level))


def write_features(
    target: Location,
    rows: Iterable[tuple[str, np.ndarray]],
    shape: tuple[int, int],
    problems: list[Problem],
) -> None:
    """Stream `rows` to `target`. `problems` is read last, so making the rows may add to it."""
    schema = pa.schema({"key": pa.string(), "features": pa.binary(2 * shape[0] * shape[1])})
    # fp16 activations barely compress, and plain pages read at the speed of the disk.
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    remaining = iter(rows)
    with target.writing() as file, pq.ParquetWriter(file, schema, **plain) as writer:
        while block := list(itertools.islice(remaining, BLOCK_ROWS)):
            columns = [[key for key, _ in block], [features.tobytes() for _, features in block]]
            writer.write_table(pa.table(columns, schema=schema))
        writer.add_key_value_metadata(_metadata(problems, shape=shape))


def write_cosines(target: Location, cosines: Mapping[str, list[float]]) -> None:
    """Store, by an image's key, the cosine of each of its texts with it."""
    schema = pa.schema({"key": pa.string(), "cosines": pa.list_(pa.float32())}, _metadata([]))
    with target.writing() as file:
        pq.write_table(pa.table([list(cosines), list(cosines.values())], schema=schema), file)


def read_cosines(place: Location) -> dict[str, list[float]]:
    table = open_parquet(place, pa.BufferReader(place.read_bytes())).read(use_threads=False)
    return {row["key"]: row["cosines"] for row in table.to_pylist()}


def _metadata(problems: list[Problem], **more: Any) -> dict[str, str]:
    notes = {"format_version": FORMAT_VERSION, "problems": list(map(asdict, problems))}
    return {"raycap": json.dumps(notes | more)}


def _read_metadata(file: pq.ParquetFile) -> dict[str, Any]:
    return dict(json.loads(file.metadata.metadata[b"raycap"]))


def _read_problems(file: pq.ParquetFile) -> list[Problem]:
    return [Problem(**problem) for problem in _read_metadata(file)["problems"]]


def open_parquet(
    place: Location, file: pa.NativeFile, footer: pa.NativeFile | None = None
) -> pq.ParquetFile:
    try:
        metadata = footer and pq.read_metadata(footer)
        return pq.ParquetFile(file, metadata=metadata, pre_buffer=False)
    except pa.ArrowInvalid as error:
        raise RaycapError(
            f"{place}: this cache file is damaged. Delete it, and `raycap run` makes it again."
        ) from error


def _to_row(parsed: CachedSample) -> dict[str, Any]:
    return vars(parsed.entry) | {
        "key": parsed.key,
        "extent": parsed.extent,
        "image_id": json.dumps(parsed.entry.image_id),
        "fields": json.dumps(parsed.entry.fields),
        "skeletons": [parse.skeleton for parse in parsed.parses],
        "attributes": [parse.attributes for parse in parsed.parses],
    }


def _from_row(row: dict[str, Any]) -> CachedSample:
    image_id, fields = json.loads(row["image_id"]), json.loads(row["fields"])
    entry = Entry(
        image_id, row["file_name"], row["captions"], row["split"], fields, [], row["tags"]
    )
    parses = list(map(Decomposition, row["skeletons"], row["attributes"]))
    return CachedSample(row["key"], entry, parses, row["extent"] and tuple(row["extent"]))
