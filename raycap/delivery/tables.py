"""`--out`: all captions in one CSV, JSON Lines, Parquet or COCO results file.

A table grows as the work goes on, so that an interrupted run resumes. Each save reads the file
again and replaces it whole. So it is valid at any moment, also as Parquet or on S3, and a
correction that was saved in the meantime stays.
"""

import codecs
import contextlib
import csv
import io
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.listing import is_below
from raycap.data.readers.delimited import escape_formula, find_header
from raycap.data.readers.formats import read_rows
from raycap.data.readers.rows import TableOptions
from raycap.data.samples import BadSample
from raycap.delivery.output import Line, Output, SourceImage, real_name, resolved
from raycap.errors import RaycapError, first_line
from raycap.progress import say
from raycap.storage import Location

# The server's page writes the same.
DELIVERED_COLUMNS = ("image", "caption", "confidence", "calibrated", "keywords")
_OTHER_COLUMNS = f"its columns are not {', '.join(DELIVERED_COLUMNS)}"
_READING = TableOptions(encoding="utf-8")
_WORK_PER_SAVE = 20  # So saving takes at most a twentieth of the time, however long the table.


class _TableFormat(NamedTuple):
    """Appending keeps the earlier rows, to the byte in a text file, or raises ValueError."""

    name: str
    append: Callable[[bytes, list[Line]], bytes]


class Table(Output):
    def __init__(self, file: Location, kind: _TableFormat, overwrite: bool) -> None:
        self._file, self._format, self._replaces = file, kind, overwrite
        self._folder = resolved(file.parent)
        self._unsaved: list[Line] = []
        self._next_save = 0.0
        self._has_warned = False
        self.skip_reason = f"have a row in {file}"
        with self._as_user_error():
            self._present = Counter(map(self._key, self._listed_images()))

    def _listed_images(self) -> Iterator[str]:
        if not (content := self._content()):
            return
        if self._format.name != "parquet":
            content.decode()  # New rows would be in another encoding than the old.
        try:
            rows = read_rows(self._file, replace(_READING, format=self._format.name))
            for where, row in rows:
                if isinstance(row, BadSample):
                    raise ValueError(f"{where}: {row}")
                if not {*DELIVERED_COLUMNS} <= {*(rows.header or row)}:
                    raise ValueError(_OTHER_COLUMNS)
                yield str(row.get("image", ""))
        except RaycapError as error:
            raise ValueError(str(error).removeprefix(f"{self._file}: ").rstrip(".")) from error
        if rows.header and not {*DELIVERED_COLUMNS} <= {*rows.header}:
            raise ValueError(_OTHER_COLUMNS)

    def wants(self, image: SourceImage) -> bool:
        name = self._name(image)
        if name.encode(errors="replace").decode() != name:
            raise BadSample("its name is not UTF-8, so a table cannot hold it. Rename it")
        # Counted, because an image in a shard may have the name of a file.
        key = self._key(name)
        self._present[key] -= 1
        return self._present[key] < 0

    def write(self, image: SourceImage, line: Line) -> None:
        name = self._name(image)
        self._unsaved.append(line | {"image": name})
        if image.file and name == image.file.uri and not self._has_warned:
            self._has_warned = True
            say(f"Note: {self._file} is not above its images, so reading it back needs --images.")

    def checkpoint(self) -> None:
        if (start := time.monotonic()) >= self._next_save:
            self._save()
            self._next_save = start + _WORK_PER_SAVE * (time.monotonic() - start)

    def close(self, is_complete: bool) -> None:
        self._save()

    def _save(self) -> None:
        if not self._unsaved:
            return
        with self._as_user_error():
            content = self._format.append(self._content(), self._unsaved)
        # Cleared first: after Ctrl-C in between, a row is captioned again rather than doubled.
        self._unsaved = []
        self._file.write_bytes(content)
        self._replaces = False

    def _content(self) -> bytes:
        return self._file.read_bytes() if not self._replaces and self._file.exists() else b""

    @contextlib.contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else first_line(error)
            raise RaycapError(
                f"--out {self._file}: exists, and is no table that raycap can add to: {cause}. "
                "Choose another name, or replace it with --overwrite."
            ) from error

    def _name(self, image: SourceImage) -> str:
        """Relative to the table if the image is below it, so that the two can move together."""
        if not (file := image.file):
            return image.name
        named = real_name(file)
        # A link to a file elsewhere is not below it: readers would refuse to follow it.
        inside = is_below(named, self._folder) and is_below(resolved(file), self._folder)
        return named.relative_to(self._folder) if inside else file.uri

    def _key(self, name: str) -> Location:
        is_whole = name.startswith("/") or "://" in name
        return real_name(Location(name) if is_whole else self._folder / name)


def _append_csv(content: bytes, rows: list[Line]) -> bytes:
    # Without the byte-order mark, Excel reads a file in the system's code page.
    content = content or codecs.BOM_UTF8 + ",".join(DELIVERED_COLUMNS).encode() + b"\r\n"
    # A spreadsheet may have added columns, or changed the delimiter.
    if not (header := find_header(content.decode("utf-8-sig").replace("\r", "\n"), _READING)):
        raise ValueError(_OTHER_COLUMNS)
    text = io.StringIO()
    writer = csv.DictWriter(text, header.names, delimiter=header.delimiter)
    writer.writerows({name: _cell(row[name]) for name in DELIVERED_COLUMNS} for row in rows)
    return _with_line_end(content, b"\r\n") + text.getvalue().encode()


def _cell(value: object) -> str:
    text = ", ".join(value) if isinstance(value, list) else value
    return escape_formula(text) if isinstance(text, str) else json.dumps(text)


def _append_jsonl(content: bytes, rows: list[Line]) -> bytes:
    lines = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
    return _with_line_end(content, b"\n") + lines.encode(errors="backslashreplace")


def _with_line_end(content: bytes, end: bytes) -> bytes:
    return content + end if content and not content.endswith(b"\n") else content


def _append_parquet(content: bytes, rows: list[Line]) -> bytes:
    try:
        earlier = [pq.ParquetFile(pa.BufferReader(content)).read()] if content else []
        # Permissive: a column of empty lists has no type yet, and a later run may add --n-best.
        whole = pa.concat_tables(
            [*earlier, pa.Table.from_pylist(rows)], promote_options="permissive"
        )
    except (pa.ArrowException, OSError) as error:
        raise ValueError(error) from error
    file = io.BytesIO()
    pq.write_table(whole, file)
    return file.getvalue()


FORMATS = {
    ".csv": _TableFormat("csv", _append_csv),
    ".jsonl": _TableFormat("jsonl", _append_jsonl),
    ".parquet": _TableFormat("parquet", _append_parquet),
}


class CocoResults(Output):
    """A COCO results file is there to be scored, so it is written whole or not at all."""

    def __init__(self, file: Location) -> None:
        # `--out *.jpg` would otherwise write over a photo, so --overwrite does not lift this.
        if file.exists() and file.info().size and not _holds_results(file):
            raise RaycapError(f"--out {file}: exists and is no results file. Choose another name.")
        self._file = file
        self._rows: list[Line] = []

    def wants(self, image: SourceImage) -> bool:
        return True

    def write(self, image: SourceImage, line: Line) -> None:
        self._rows.append({"image_id": image.image_id, "caption": line["caption"]})

    def close(self, is_complete: bool) -> None:
        if is_complete and self._rows:
            self._file.write_json(self._rows)


def _holds_results(file: Location) -> bool:
    try:
        return all(row.keys() == {"image_id", "caption"} for row in file.read_json())
    except (RaycapError, AttributeError, TypeError):
        return False
