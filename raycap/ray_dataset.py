"""`raycap.read`: any dataset that raycap reads, as a Ray Dataset. Tasks read the images."""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from raycap.config import DataConfig
from raycap.data.batching import bounded_batches
from raycap.data.readers import open_source
from raycap.data.readers.parquet import EmbeddedImage
from raycap.data.readers.streaming import split_records, with_embedded
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, Record, warn_problems
from raycap.data.shards import Shard, ShardSet, check_size, read_shard
from raycap.errors import RaycapError
from raycap.runtime.cluster import keep_ray_running
from raycap.storage import thread_map

_ROWS_A_BLOCK = 128
_TEXTS = pa.list_(pa.string())
_COLUMNS = {"key": pa.string(), "image": pa.binary(), "captions": _TEXTS, "split": pa.string()}
_OPTIONAL = {"paragraphs": _TEXTS, "tags": _TEXTS, "image_id": None}
_Row = tuple[Entry, bytes]


def read_dataset(data: str, config: DataConfig, columns: Sequence[str]) -> Any:
    source = open_source(data, config)
    pieces: Sequence[Shard | list[Record]]
    if isinstance(source, ShardSet):
        pieces = source.shards
        thread_map(check_size, source.shards)
    else:
        pieces = _pieces(source, config)
        source.read_stats().check_limit(source.file, source.problems, config.max_rejected)
    more = [name for name in columns if name not in _COLUMNS]
    warn_problems(source.problems, [*source.warnings, *_unknown_fields(source, more)])
    keep_ray_running()
    import ray.data

    blocks = [pa.table({"piece": [pickle.dumps(piece)]}) for piece in pieces]
    return ray.data.from_blocks(blocks).map_batches(
        _read_pieces, fn_args=[more], batch_size=None, batch_format="pyarrow"
    )


def _unknown_fields(source: CaptionTable | ShardSet, columns: list[str]) -> list[str]:
    """Only warnings, since later shards may have a field that the first lacks."""
    asked = [name for name in columns if name not in _OPTIONAL]
    if not asked:
        return []
    if isinstance(source, ShardSet):
        rows = itertools.islice(_of_shard(source.shards[0], []), _ROWS_A_BLOCK)
        entries = [entry for entry, _ in rows]
        seen = "the first shard's first images"
    else:
        entries = [record.entry for record in source.records.values()]
        seen = "the images"
    known = {name for entry in entries for name in entry.fields}
    offered = ", ".join([*_OPTIONAL, *sorted(known)][:20])
    return [
        f"columns: none of {seen} has the field '{name}', so it is null. They have {offered}."
        for name in asked
        if name not in known
    ]


def _pieces(table: CaptionTable, config: DataConfig) -> list[list[Record]]:
    """A Parquet file is read from its start, so its images are one piece."""
    pieces = []
    for file, group in itertools.groupby(split_records(table, config), _embedding_file):
        records = list(group)
        size = len(records) if file else _ROWS_A_BLOCK
        pieces += [records[start : start + size] for start in range(0, len(records), size)]
    return pieces


def _embedding_file(record: Record) -> object:
    return record.image.file if isinstance(record.image, EmbeddedImage) else None


def _read_pieces(pieces: pa.Table, columns: list[str]) -> Iterator[pa.Table]:
    for piece in map(pickle.loads, pieces["piece"].to_pylist()):
        problems: list[Problem] = []
        read_rows = _of_shard if isinstance(piece, Shard) else _of_records
        rows = read_rows(piece, problems)
        for block in bounded_batches(rows, _ROWS_A_BLOCK, lambda row: len(row[1])):
            yield _table(block, columns)
        warn_problems(problems)


def _of_shard(shard: Shard, problems: list[Problem]) -> Iterator[_Row]:
    for item in read_shard(shard):
        if isinstance(item, Problem):
            problems.append(item)
        else:
            yield item.entry, item.image


def _of_records(records: list[Record], problems: list[Problem]) -> Iterator[_Row]:
    for record, embedded in with_embedded(records):
        assert record.image
        try:
            yield record.entry, record.image.read_bytes() if embedded is None else embedded
        except BadSample as error:
            problems.append(Problem(str(record.image), str(error)))


def _table(rows: list[_Row], columns: list[str]) -> pa.Table:
    cells = [(x.file_name, image, x.captions or x.paragraphs, x.split) for x, image in rows]
    table = pa.table(list(zip(*cells, strict=True)), schema=pa.schema(_COLUMNS))
    for name in columns:
        values = [getattr(x, name) if name in _OPTIONAL else x.fields.get(name) for x, _ in rows]
        try:
            table = table.append_column(name, pa.array(values, _OPTIONAL.get(name)))
        except pa.ArrowException as error:
            raise RaycapError(f"columns: the field '{name}' has mixed types: {error}") from None
    return table
