"""A CSV or TSV table: a row for each image, or for each caption."""

import ast
import contextlib
import re
from collections.abc import Callable
from typing import Any

from raycap.config import DataConfig
from raycap.data.image_names import is_image_name
from raycap.data.nested import steps_of
from raycap.data.samples import BadSample
from raycap.data.sources.formats import columns, own_tables
from raycap.data.sources.formats.cells import column_key
from raycap.data.sources.formats.header import Header, find_header, id_and_text
from raycap.data.sources.formats.quoting import Line, StrayQuoteDetector, read_rows
from raycap.data.sources.formats.rows import RowReader
from raycap.data.sources.formats.table import CaptionTable, MatchLevel, NotCaptions
from raycap.errors import RaycapError
from raycap.storage import Location

_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"')
_LIST = re.compile(rf"\[(?:(?:{_LITERAL.pattern})[, \n]*+)++\]")


def read(file: Location, text: str, config: DataConfig) -> CaptionTable:
    if not (header := find_header(text, config)):
        raise RaycapError(f"{file}: has no line of two cells or more, so it is no table.")
    names = [name.strip() for name in header.names]
    while not names[-1]:  # A spreadsheet pads the header to its widest row.
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        # An unrelated table must not stop the search for captions in a folder.
        is_exact = columns.match_header(names, config) is MatchLevel.EXACT
        error = RaycapError if is_exact else NotCaptions
        raise error(f"{file}: has two columns called '{repeated[0]}'. Rename one.")
    table = CaptionTable(file, "TSV table" if header.delimiter == "\t" else "CSV table")
    rows = _nonempty_rows(text, header)
    if header.numbered and not any(map(is_image_name, rows[0].cells or () if rows else ())):
        table.match = MatchLevel.INFERRED
    parse = _parse_guarded if own_tables.is_guarded(names) else _parse_cell
    sample = [_row(names, row.cells, parse) for row in rows[: columns.SAMPLE_ROWS] if row.cells]
    chosen = columns.choose_columns(table, sample, config, names)
    if any("\n" in cell for row in rows for cell in row.cells or ()):
        plain = list(map(column_key, names))
        roots = (root for name in chosen.image for root in (name, *steps_of(name)[:1]))
        image = next((plain.index(name) for name in roots if name in plain), 0)
        rows = _nonempty_rows(text, header, detector := StrayQuoteDetector(header.delimiter, image))
        table.warnings += detector.warnings(file)
    reader = RowReader(table, chosen, config)
    for number, cells in table.counted(rows):
        with table.row(where := f"{file}:{number}"):
            if cells is None:
                raise BadSample(
                    "its quotes do not pair up. "
                    'Quote the whole cell, and write a quote inside it as ""'
                )
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BadSample(
                    f"has {len(cells)} cells under {len(names)} headings. "
                    f"Put quotes around text that holds {header.delimiter!r}"
                )
            reader.add(_row(names, cells, parse), where)
    return table


def _nonempty_rows(
    text: str, header: Header, detector: StrayQuoteDetector | None = None
) -> list[Line]:
    raw = text.split("\n")
    lines = read_rows(raw, header.line, header.delimiter, detector)
    if header.numbered and len(header.names) == 2:
        lines = [_whole_caption(row, raw[row.number - 1], header.delimiter) for row in lines]
    return [row for row in lines if row.cells is None or any(map(str.strip, row.cells))]


def _whole_caption(row: Line, line: str, delimiter: str) -> Line:
    if row.cells and len(row.cells) > 2 and (cells := id_and_text(line, delimiter)):
        return Line(row.number, cells)
    return row


def _row(names: list[str], cells: list[str], parse: Callable[[str], Any]) -> dict[str, Any]:
    pairs = zip(names, cells, strict=False)
    return {name: parse(cell) for name, cell in pairs if cell.strip()}


def _parse_guarded(cell: str) -> str | list[str]:
    return _parse_cell(own_tables.unguard(cell))


def _parse_cell(cell: str) -> str | list[str]:
    """Parse the lists that pandas writes: ['a', 'b'] for a list and ['a' 'b'] for an array."""
    if cell.startswith(("['", '["')) and _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in _LITERAL.findall(cell)]
    return cell
