"""A Parquet table that names its images, or holds them as the Hugging Face Hub's do."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.chats import is_chat
from raycap.data.image_names import is_mask_name
from raycap.data.images import EXTENSIONS
from raycap.data.nested import select
from raycap.data.readers.columns import IMAGE_COLUMNS
from raycap.data.readers.rows import PlacedRows, Row, Rows, TableOptions
from raycap.data.readers.table import MatchLevel, UnclearColumns
from raycap.data.readers.values import column_key, first_item
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.storage import Location

MAGIC, PARQUET_TABLE = b"PAR1", "Parquet table"
_BATCH_ROWS = 32
_IMAGE_COLUMN = "embedded image"  # A new one, as a chat holds both the image and the captions.


@dataclass(frozen=True)
class EmbeddedImage:
    """An image stored in a Parquet cell. To read many in one pass, use `read_images`."""

    file: Location
    column: str
    row: int
    size: int
    digest: str
    name: str  # Its name in the table, which need not be unique.

    def __str__(self) -> str:
        return self.name

    @property
    def key(self) -> str:
        """Rows merge only if both name and bytes are the same."""
        return self.digest if self.name == self.digest else f"{self.digest}/{self.name}"

    def stamp(self) -> tuple[int, str]:
        return self.size, self.digest

    def read_bytes(self) -> bytes:
        return next(read_images([self]))


def read_parquet(file: Location, options: TableOptions, limit: int | None) -> Rows:
    def read(names: Sequence[str] | None) -> PlacedRows:
        for index, row in enumerate(itertools.islice(_rows(file, names), limit)):
            yield f"{file}: row {index}", row

    rows = Rows(file, PARQUET_TABLE, options, read, [], MatchLevel.LIKELY, sample_size=_BATCH_ROWS)
    rows.is_partial = bool(limit and list(itertools.islice(_rows(file, []), limit, limit + 1)))
    return rows


def with_embedded_images(rows: Rows) -> Rows:
    """If a column holds images, the rows get another, with an EmbeddedImage for each."""
    if not (column := _embedded_column(rows)):
        return rows

    def read(names: Sequence[str] | None) -> PlacedRows:
        for index, (where, row) in enumerate(rows.read(names)):
            try:
                if isinstance(row, dict) and column in row:
                    row[_IMAGE_COLUMN] = _image(rows.file, index, row, column)
                yield where, row
            except BadSample as error:
                yield where, error

    return replace(rows, read=read, options=replace(rows.options, image_column=_IMAGE_COLUMN))


def read_images(images: list[EmbeddedImage]) -> Iterator[bytes]:
    """The bytes of `images`, which must be in the order of their files and rows."""
    for (file, column), wanted in itertools.groupby(images, lambda one: (one.file, one.column)):
        rows = enumerate(_rows(file, [column]))
        for image in wanted:
            row = next((row for index, row in rows if index == image.row), {})
            yield (_bytes(row.get(column)) if isinstance(row, dict) else None) or b""


def _rows(file: Location, names: Sequence[str] | None) -> Iterator[Row | BadSample]:
    try:
        with file.open() as opened:
            reader = pq.ParquetFile(opened, buffer_size=8 << 20, pre_buffer=False)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            if any(g.total_byte_size > MAX_MEMBER_BYTES * max(g.num_rows, 1) for g in groups):
                raise RaycapError(f"{file}: has rows of over {MAX_MEMBER_BYTES >> 20} MiB.")
            for batch in reader.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                yield from _converted(batch)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise RaycapError(f"{file}: not a whole Parquet file ({error}). Copy it again.") from error


def _converted(batch: pa.RecordBatch) -> list[Row | BadSample]:
    """A cell that Python cannot hold, such as text that is not UTF-8, costs only its row."""
    try:
        return list(batch.to_pylist())
    except (pa.ArrowException, ValueError, OverflowError) as error:
        if batch.num_rows == 1:
            return [BadSample(f"has a cell that cannot be read: {error}")]
    return [row for index in range(batch.num_rows) for row in _converted(batch.slice(index, 1))]


def _embedded_column(rows: Rows) -> str | None:
    sample, stated = rows.sample(), rows.options.image_column
    found = [name for row in sample[:1] for name in row if any(_bytes(r[name]) for r in sample)]
    wanted = [column_key(stated)] if stated else IMAGE_COLUMNS
    named = [name for name in found if column_key(name) in wanted]
    if named or stated:
        return next(iter(named), None)
    # Beside a column of file names, bytes are more likely a hash or a mask.
    if found and any(column_key(name) in IMAGE_COLUMNS for name in sample[0]):
        found = [name for name in found if isinstance(sample[0][name], dict) or name in EXTENSIONS]
    found = [name for name in found if not is_mask_name(name)] or found
    if len(found) > 1:
        raise UnclearColumns(
            f"{rows.file}: {' and '.join(found)} hold images. Choose with --image-column."
        )
    return next(iter(found), None)


def _image(file: Location, index: int, row: Row, column: str) -> EmbeddedImage | str:
    """A cell without bytes may still have a path."""
    if isinstance(cell := row[column], list):
        if len(cells := _image_cells(cell)) != 1:
            raise BadSample(f"has {len(cells)} images, and a caption describes one")
        cell = cells[0]
    path = cell.get("path") if isinstance(cell, dict) else None
    if not (content := _bytes(cell)):
        if not path:
            raise BadSample(f"its '{column}' is empty")
        return str(path)
    digest = hashlib.sha256(content).hexdigest()[:16]
    names = [path, *(row.get(name) for name in IMAGE_COLUMNS)]
    name = next((name for name in names if name and isinstance(name, str)), digest)
    return EmbeddedImage(file, column, index, len(content), digest, name)


def _image_cells(items: list[Any]) -> list[Any]:
    return select(items, ["content", "image"]) if is_chat(items) else items


def _bytes(cell: Any) -> bytes | None:
    cell = first_item(_image_cells(cell)) if isinstance(cell, list) else cell
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None
