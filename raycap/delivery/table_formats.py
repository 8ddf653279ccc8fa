"""CSV, JSON Lines and Parquet: reading a table's rows, and adding rows after them.

Reading raises ValueError. Adding leaves the earlier rows as they are, to the byte in a text file.
"""

import codecs
import csv
import io
import json
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.sources.formats.own_tables import COLUMNS, guard, unguard
from raycap.delivery.output import Line


class TableFormat(NamedTuple):
    read: Callable[[bytes], list[Line]]
    append: Callable[[bytes, list[Line]], bytes]


def _csv_reader(content: bytes) -> csv.DictReader:
    text = io.StringIO(content.decode("utf-8-sig"), newline="")
    # Spreadsheets save with semicolons where a comma is the decimal mark.
    delimiter = max(",;", key=text.readline().count)
    text.seek(0)
    reader = csv.DictReader(text, restval="", delimiter=delimiter, strict=True)
    if not {*COLUMNS} <= {*(reader.fieldnames or ())}:
        raise ValueError(f"its columns are not {', '.join(COLUMNS)}")
    return reader


def _read_csv(content: bytes) -> list[Line]:
    try:
        return [row | {"image": unguard(row["image"])} for row in _csv_reader(content)]
    except csv.Error as error:
        raise ValueError(error) from error


def _append_csv(content: bytes, rows: list[Line]) -> bytes:
    # Without the byte-order mark, Excel reads a file in the system's code page.
    content = content or codecs.BOM_UTF8 + ",".join(COLUMNS).encode() + b"\r\n"
    reader, text = _csv_reader(content), io.StringIO()
    writer = csv.DictWriter(text, reader.fieldnames or (), dialect=reader.reader.dialect)
    writer.writerows({name: _cell(row[name]) for name in COLUMNS} for row in rows)
    return _with_line_end(content, b"\r\n") + text.getvalue().encode()


def _cell(value: object) -> str:
    text = ", ".join(value) if isinstance(value, list) else value
    return guard(text) if isinstance(text, str) else json.dumps(text)


def _read_jsonl(content: bytes) -> list[Line]:
    return [json.loads(line) for line in content.splitlines() if line.strip()]


def _append_jsonl(content: bytes, rows: list[Line]) -> bytes:
    lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
    return _with_line_end(content, b"\n") + lines.encode(errors="backslashreplace")


def _with_line_end(content: bytes, end: bytes) -> bytes:
    return content + end if content and not content.endswith(b"\n") else content


def _parquet_table(content: bytes) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(error) from error


def _read_parquet(content: bytes) -> list[Line]:
    table = _parquet_table(content)
    return list(table.select([name for name in COLUMNS if name in table.column_names]).to_pylist())


def _append_parquet(content: bytes, rows: list[Line]) -> bytes:
    tables = [*([_parquet_table(content)] if content else []), pa.Table.from_pylist(rows)]
    try:
        # Permissive: a column of empty lists has no type yet, and a later run may add --n-best.
        whole = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(error) from error
    pq.write_table(whole, file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    ".csv": TableFormat(_read_csv, _append_csv),
    ".jsonl": TableFormat(_read_jsonl, _append_jsonl),
    ".parquet": TableFormat(_read_parquet, _append_parquet),
}
