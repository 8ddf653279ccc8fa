"""A CSV or TSV table with a header: a row for each image, or for each caption."""

import ast
import contextlib
import csv
import io
from typing import NamedTuple

from raycap.data.formats.rows import entry_of, has_columns
from raycap.data.formats.table import CaptionTable
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

_LINES_ABOVE_THE_HEADER = 5


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def matches(text: str) -> bool:
    return _header(text) is not None


def read(file: Location, text: str) -> CaptionTable:
    header = _header(text)
    assert header
    names = [name.strip() for name in header.names]
    while not names[-1]:  # A spreadsheet pads the header to its widest row.
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise RaycapError(f"{file}: has two columns called '{repeated[0]}'. Rename one.")
    table = CaptionTable(file, "TSV table" if header.delimiter == "\t" else "CSV table")
    body = "".join(text.split("\n", header.line)[header.line :])
    for number, cells in _rows(file, body, header):
        with table.row(where := f"{file}:{number}"):
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BadSample(
                    f"has {len(cells)} cells under {len(names)} headings. "
                    f"Put quotes around text that holds {header.delimiter!r}"
                )
            pairs = zip(names, cells, strict=False)
            table.add(entry_of({name: _value(cell) for name, cell in pairs if cell.strip()}), where)
    return table


def _value(cell: str) -> str | list[str]:
    """pandas writes a list of texts as Python would."""
    if cell.startswith(("['", '["')) and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            if isinstance(listed := ast.literal_eval(cell), list):
                return listed
    return cell


def _header(text: str) -> _Header | None:
    lines = text[:65536].split("\n")[: _LINES_ABOVE_THE_HEADER + 1]
    for number, line in enumerate(lines, 1):
        for delimiter in "\t,;|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if has_columns(names):
                return _Header(number, delimiter, names)
    return None


def _rows(file: Location, body: str, header: _Header) -> list[tuple[int, list[str]]]:
    # Strict, since a quote that never closes would swallow the rows after it.
    reader = csv.reader(
        io.StringIO(body), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    rows, number = [], header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((number, cells))
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise RaycapError(
            f"{file}:{number}: its quotes do not pair up ({error}). "
            'Quote the whole cell, and write a quote inside it as "".'
        ) from error
    return rows
