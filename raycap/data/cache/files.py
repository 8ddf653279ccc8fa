"""What `prepare` caches for a shard: a captions file and a features file, matched by key.

A row group of the features file is a block, the unit in which later stages read.
"""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.samples import Entry, Problem
from raycap.errors import RaycapError
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption

FORMAT_VERSION = 1
BLOCK_ROWS = 256

_WORDS = pa.list_(pa.string())
_CAPTIONS_SCHEMA = pa.schema(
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
    """Opens each of a shard's files once, however many blocks are read."""

    def __init__(self, files: ShardFiles) -> None:
        self.files = files

    def problems(self) -> list[Problem]:
        """What was rejected, by key within the shard, as the shard may later lie elsewhere."""
        return _read_problems(self._captions) + _read_problems(self._features)

    def rows_of_other_level(self) -> int:
        return int(_read_metadata(self._captions)["other_level"])

    @property
    def blocks(self) -> range:
        return range(self._features.num_row_groups)

    def read_parsed(self, block: int) -> list[CachedSample]:
        """The captions of the images in that block, in the order of their features."""
        try:
            rows = [self._row_of[key] for key in self._column(block, "key").to_pylist()]
        except KeyError as key:
            raise RaycapError(
                f"{self.files.captions}: lacks the image {key} of {self.files.features}. "
                "Delete both, and `raycap run` makes them again."
            ) from None
        return list(map(_from_row, self._table.take(rows).to_pylist()))

    def read_features(self, block: int) -> np.ndarray:
        column = self._column(block, "features")
        shape = (len(column), *_read_metadata(self._features)["shape"])
        return np.ndarray(shape, np.float16, column.buffers()[1])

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
        return _open(self.files.captions, pa.BufferReader(self.files.captions.read_bytes()))

    @cached_property
    def _features(self) -> pq.ParquetFile:
        return _open(self.files.features, self.files.features.open())

    @cached_property
    def _table(self) -> pa.Table:
        return self._captions.read(use_threads=False)

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._table["key"].to_pylist())}


def write_captions(
    target: Location, rows: list[CachedSample], problems: list[Problem], other_level: int = 0
) -> None:
    """`other_level` counts the rows that lack the level, and hold texts of the other."""
    table = pa.Table.from_pylist([_to_row(parsed) for parsed in rows], _CAPTIONS_SCHEMA)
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
    table = _open(place, pa.BufferReader(place.read_bytes())).read(use_threads=False)
    return {row["key"]: row["cosines"] for row in table.to_pylist()}


def _metadata(problems: list[Problem], **more: Any) -> dict[str, str]:
    notes = {"format_version": FORMAT_VERSION, "problems": list(map(asdict, problems))}
    return {"raycap": json.dumps(notes | more)}


def _read_metadata(file: pq.ParquetFile) -> dict[str, Any]:
    return dict(json.loads(file.metadata.metadata[b"raycap"]))


def _read_problems(file: pq.ParquetFile) -> list[Problem]:
    return [Problem(**problem) for problem in _read_metadata(file)["problems"]]


def _open(place: Location, file: pa.NativeFile) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(file, pre_buffer=False)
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
