"""A CSV, JSON Lines or Parquet table, opened to change some rows and keep all else.

The readers give what a table means. This keeps what it holds: a person's own columns, a title above
the header, and the delimiter that their spreadsheet chose.
"""

import codecs
import csv
import io
import json
from abc import ABC, abstractmethod

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.authors import stamped_code_page
from raycap.data.readers.delimited import escape_formula, find_header, split_lines, unescape_formula
from raycap.data.readers.rows import Row, TableOptions
from raycap.data.readers.values import column_key
from raycap.plaintext import decode_text

# The review page writes these too. The last three are added to a table that lacks them.
CSV_COLUMNS = (
    "image", "caption", "confidence", "calibrated", "keywords", "approved", "rejected", "stamp"
)  # fmt: skip


class Sheet(ABC):
    """The constructor takes a file's content, which may be empty, or raises ValueError."""

    def __init__(self, content: bytes, name: str) -> None:
        self.names: list[str] = []
        self.rows: list[Row] = []
        if content.strip():
            self._load(content, name)
        self.names = self.names or list({name: None for row in self.rows for name in row})

    @abstractmethod
    def _load(self, content: bytes, name: str) -> None: ...

    @abstractmethod
    def dump(self) -> bytes: ...

    def values(self, row: Row) -> Row:
        return row

    def fill(self, row: Row, values: Row) -> None:
        """Set the row's cells, in whatever case their columns are spelled. None empties one."""
        spelled = {column_key(name): name for name in self.names}
        for name, value in values.items():
            if value is not None:
                row[spelled.get(name, name)] = value
            else:
                row.pop(spelled.get(name, name), None)


class Csv(Sheet):
    def __init__(self, content: bytes, name: str) -> None:
        self._title, self._delimiter = "", ","
        super().__init__(content, name)

    def _load(self, content: bytes, name: str) -> None:
        encoding = stamped_code_page(content)
        text = decode_text(content, name, encoding, "--encoding of `raycap inspect`")
        if not (header := find_header(text, TableOptions())):
            raise ValueError("it has no header")
        lines = text.split("\n")
        self._title = "".join(f"{line}\r\n" for line in lines[: header.line - 1])
        self._delimiter = header.delimiter
        rows = []
        for number, cells in split_lines(lines, header.line, header.delimiter, lambda *_: False):
            if cells is None or any(map(str.strip, cells[len(header.names) :])):
                raise ValueError(f"line {number} has a stray quote, or more cells than the header")
            if any(map(str.strip, cells)):
                rows.append(cells)
        # Columns without a name are told apart by their number of spaces.
        self.names = [name.strip() or " " * at for at, name in enumerate(header.names)]
        if len(set(map(column_key, filter(str.strip, self.names)))) < sum(
            map(bool, map(str.strip, self.names))
        ):
            raise ValueError("two of its columns have the same name")
        self.rows = [dict(zip(self.names, cells, strict=False)) for cells in rows]

    def values(self, row: Row) -> Row:
        return {name: unescape_formula(cell) for name, cell in row.items() if cell.strip()}

    def fill(self, row: Row, values: Row) -> None:
        super().fill(
            row, {x: None if value is None else _cell(value) for x, value in values.items()}
        )

    def dump(self) -> bytes:
        keys = set(map(column_key, self.names))
        self.names += [x for x in (CSV_COLUMNS[-3:] if keys else CSV_COLUMNS) if x not in keys]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._delimiter)
        writer.writerow(name.strip() for name in self.names)
        writer.writerows([row.get(name, "") for name in self.names] for row in self.rows)
        # Without the byte-order mark, Excel reads a file in the system's code page.
        return codecs.BOM_UTF8 + (self._title + text.getvalue()).encode(errors="surrogateescape")


def _cell(value: object) -> str:
    is_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    text = ", ".join(value) if isinstance(value, list) and is_words else value
    return escape_formula(text) if isinstance(text, str) else json.dumps(text)


class JsonLines(Sheet):
    def _load(self, content: bytes, name: str) -> None:
        for number, line in enumerate(decode_text(content, name).split("\n"), 1):
            try:
                self.rows += [{**json.loads(line)}] if line.strip() else []
            except (ValueError, TypeError) as error:
                raise ValueError(f"line {number} is no JSON object") from error

    def dump(self) -> bytes:
        lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in self.rows)
        return lines.encode(errors="backslashreplace")


class Parquet(Sheet):
    def __init__(self, content: bytes, name: str) -> None:
        self._schema = pa.schema([])
        super().__init__(content, name)

    def _load(self, content: bytes, name: str) -> None:
        try:
            table = pq.ParquetFile(pa.BufferReader(content)).read()
        except (pa.ArrowException, OSError) as error:
            raise ValueError(error) from error
        self._schema, self.names, self.rows = table.schema, table.column_names, table.to_pylist()

    def dump(self) -> bytes:
        names = dict.fromkeys([*self.names, *(name for row in self.rows for name in row)])
        try:
            # A column of empty lists has no type yet, and a later run may add --n-best.
            found = pa.table({name: [row.get(name) for row in self.rows] for name in names})
            kept = [x if _is_scalar(x) else found.field(x.name) for x in self._schema]
            schema = pa.schema(
                [*kept, *(found.field(x) for x in names if x not in self._schema.names)]
            )
            pq.write_table(found.cast(schema), file := io.BytesIO())
        except pa.ArrowException as error:
            raise ValueError(error) from error
        return file.getvalue()


def _is_scalar(column: pa.Field) -> bool:
    return not (pa.types.is_nested(column.type) or pa.types.is_null(column.type))


SHEETS: dict[str, type[Sheet]] = {".csv": Csv, ".jsonl": JsonLines, ".parquet": Parquet}
