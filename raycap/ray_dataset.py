"""`raycap.read`: any dataset that raycap reads, as a Ray Dataset. Tasks read the images."""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.batching import sample_batches
from raycap.data.duplicates import DuplicateFinder
from raycap.data.findings import stated_split
from raycap.data.readers import open_source
from raycap.data.readers.parquet import EmbeddedImage
from raycap.data.readers.streaming import check_images, split_records, with_embedded
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, Record, Sample, warn_problems
from raycap.data.shards import Shard, ShardSet, check_size, read_shard
from raycap.errors import RaycapError
from raycap.runtime.cluster import keep_ray_running
from raycap.storage import thread_map

_ROWS_A_BLOCK = 128
_TEXTS = pa.list_(pa.string())
_COLUMNS = {"key": pa.string(), "image": pa.binary(), "captions": _TEXTS, "split": pa.string()}
_OPTIONAL = {"paragraphs": _TEXTS, "tags": _TEXTS, "image_id": None}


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
        items = itertools.islice(read_shard(source.shards[0]), _ROWS_A_BLOCK)
        entries = [item.entry for item in items if isinstance(item, Sample)]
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
    for file, group in itertools.groupby(_with_splits(table, config), _embedding_file):
        records = list(group)
        size = len(records) if file else _ROWS_A_BLOCK
        pieces += [records[start : start + size] for start in range(0, len(records), size)]
    return pieces


def _with_splits(table: CaptionTable, config: DataConfig) -> list[Record]:
    """Copies must share a split, so choosing one takes a look at every image."""
    finder = DuplicateFinder[Entry]()
    if not {"val", "test"} <= {record.entry.split for record in table.records.values()}:
        check_images(table, list(table.records.values()), finder=finder)
    records = split_records(table, config, finder.groups())
    for record in records:
        record.entry.split = stated_split(record.entry)  # A run leaves these out itself.
    return records


def _embedding_file(record: Record) -> object:
    return record.image.file if isinstance(record.image, EmbeddedImage) else None


def _read_pieces(pieces: pa.Table, columns: list[str]) -> Iterator[pa.Table]:
    for piece in map(pickle.loads, pieces["piece"].to_pylist()):
        problems = []
        items = read_shard(piece) if isinstance(piece, Shard) else _read_records(piece)
        for batch in sample_batches(items, _ROWS_A_BLOCK):
            checked = thread_map(_checked, batch)
            problems += [item for item in checked if isinstance(item, Problem)]
            if samples := [item for item in checked if isinstance(item, Sample)]:
                yield _table(samples, columns)
        warn_problems(problems)


def _checked(item: Sample | Problem) -> Sample | Problem:
    """A corrupt image would fail a later step of the user's, far from its name."""
    if isinstance(item, Sample):
        try:
            images.check(item.image)
        except BadSample as error:
            return error.at(item.entry.file_name)
    return item


def _read_records(records: list[Record]) -> Iterator[Sample | Problem]:
    """A file that cannot be opened is an error: this node may not see the data at all."""
    for record, embedded in with_embedded(records):
        assert record.image
        try:
            image = record.image.read_bytes() if embedded is None else embedded
            yield Sample(record.entry.file_name, record.entry, image)
        except BadSample as error:
            yield Problem(str(record.image), str(error))


def _table(samples: list[Sample], columns: list[str]) -> pa.Table:
    entries = [sample.entry for sample in samples]
    cells = {
        "key": [entry.file_name for entry in entries],
        "image": [sample.image for sample in samples],
        "captions": [entry.captions or entry.paragraphs for entry in entries],
        "split": [entry.split for entry in entries],
    }
    table = pa.table(cells, schema=pa.schema(_COLUMNS))
    for name in columns:
        values = [getattr(x, name) if name in _OPTIONAL else x.fields.get(name) for x in entries]
        try:
            table = table.append_column(name, pa.array(values, _OPTIONAL.get(name)))
        except pa.ArrowException as error:
            raise RaycapError(f"columns: the field '{name}' has mixed types: {error}") from None
    return table
