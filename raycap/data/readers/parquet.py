"""A Parquet table that names its images, or holds them as the Hugging Face Hub's do."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.config import DataConfig
from raycap.data.chats import is_chat
from raycap.data.cleaning import Cleaner
from raycap.data.image_names import is_mask_name
from raycap.data.images import EXTENSIONS
from raycap.data.nested import select
from raycap.data.readers.columns import IMAGE_COLUMNS, Row, choose_columns, column_key, first_item
from raycap.data.readers.rows import RowReader
from raycap.data.readers.table import CaptionTable, MatchLevel, UnclearColumns
from raycap.data.samples import BadSample
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.storage import Location

PARQUET_MAGIC = b"PAR1"
_BATCH_ROWS = 32
_KEY_COLUMN = "embedded image"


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

    def stamp(self) -> tuple[int, str]:
        return self.size, self.digest

    def read_bytes(self) -> bytes:
        return next(read_images([self]))


def read_parquet(file: Location, config: DataConfig, limit: int | None = None) -> CaptionTable:
    table = CaptionTable(file, "Parquet table", match=MatchLevel.LIKELY, cleaner=Cleaner.of(config))
    rows = _rows(file)
    start = list(itertools.islice(rows, _BATCH_ROWS))
    sample = [row for row in start if isinstance(row, dict)]
    embedded = _embedded_column(file, sample, config)
    # A chat that holds the image holds the captions too, so the image's key gets its own column.
    is_in_chat = embedded and any(is_chat(row[embedded]) for row in sample)
    key_column = _KEY_COLUMN if is_in_chat else embedded
    sample = [row | {_KEY_COLUMN: ""} for row in sample] if is_in_chat else sample
    named = config.model_copy(update={"image_column": key_column}) if embedded else config
    reader = RowReader(table, choose_columns(table, sample, named), config)
    for index, row in table.counted(enumerate(itertools.chain(start, rows))):
        if index == limit:
            table.is_partial = True
            break
        with table.row(where := f"{file}: row {index}"):
            if isinstance(row, BadSample):
                raise row
            image = _take_image(file, index, row, embedded, str(key_column)) if embedded else None
            if entry := reader.add(row, where, image):
                # Embeddings, masks and the like would swell the table and the shards.
                entry.fields = {
                    name: value if isinstance(value, str | int | float) else str(value)
                    for name, value in entry.fields.items()
                    if not isinstance(value, bytes | list | dict | None)
                }
    return table


def restore_image_names(table: CaptionTable) -> None:
    """Give each embedded image the name that the table has for it, where that is unique."""
    records = list(table.records.values())
    names = Counter(r.image.name for r in records if isinstance(r.image, EmbeddedImage))
    if not names:
        return
    table.records = {}
    for record in records:
        unique = isinstance(record.image, EmbeddedImage) and names[record.image.name] == 1
        table.put(record, str(record.image) if unique else record.entry.file_name)


def read_images(images: list[EmbeddedImage]) -> Iterator[bytes]:
    """The bytes of `images`, which must be in the order of their files and rows."""
    for (file, column), wanted in itertools.groupby(images, lambda one: (one.file, one.column)):
        rows = enumerate(_rows(file, [column]))
        for image in wanted:
            row = next((row for index, row in rows if index == image.row), {})
            yield (_bytes(row.get(column)) if isinstance(row, dict) else None) or b""


def _rows(file: Location, names: list[str] | None = None) -> Iterator[Row | BadSample]:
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


def _embedded_column(file: Location, sample: list[Row], config: DataConfig) -> str | None:
    found = [name for row in sample[:1] for name in row if any(_bytes(r[name]) for r in sample)]
    wanted = [column_key(config.image_column)] if config.image_column else IMAGE_COLUMNS
    named = [name for name in found if column_key(name) in wanted]
    if named or config.image_column:
        return next(iter(named), None)
    # Beside a column of file names, bytes are more likely a hash or a mask.
    if found and any(column_key(name) in IMAGE_COLUMNS for name in sample[0]):
        found = [name for name in found if isinstance(sample[0][name], dict) or name in EXTENSIONS]
    found = [name for name in found if not is_mask_name(name)] or found
    if len(found) > 1:
        raise UnclearColumns(
            f"{file}: {' and '.join(found)} hold images. Choose with --image-column."
        )
    return next(iter(found), None)


def _take_image(
    file: Location, index: int, row: Row, column: str, key_column: str
) -> EmbeddedImage | None:
    """Replace the cell by a key, so that rows merge only if both name and bytes are the same."""
    if isinstance(cell := row[column], list):
        if len(cells := _image_cells(cell)) != 1:
            raise BadSample(f"has {len(cells)} images, and a caption describes one")
        cell = cells[0]
    path = cell.get("path") if isinstance(cell, dict) else None
    if not (content := _bytes(cell)):
        if not path:
            raise BadSample(f"its '{column}' is empty")
        return None
    digest = hashlib.sha256(content).hexdigest()[:16]
    names = [path, *(row.get(name) for name in IMAGE_COLUMNS)]
    name = next((name for name in names if name and isinstance(name, str)), None)
    row[key_column] = f"{digest}/{name}" if name else digest
    return EmbeddedImage(file, column, index, len(content), digest, name or digest)


def _image_cells(items: list[Any]) -> list[Any]:
    return select(items, ["content", "image"]) if is_chat(items) else items


def _bytes(cell: Any) -> bytes | None:
    cell = first_item(_image_cells(cell)) if isinstance(cell, list) else cell
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None
