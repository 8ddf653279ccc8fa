"""A CSV or TSV table: a row for each image, or for each caption."""

import ast
import contextlib
import itertools
import re
import statistics
from typing import Any, NamedTuple

from raycap.config import DataConfig
from raycap.data.samples import BadSample
from raycap.data.sources.formats import columns
from raycap.data.sources.formats.quoting import Line, StrayQuoteDetector, read_rows, split_line
from raycap.data.sources.formats.table import CaptionTable, MatchLevel, NotCaptions, numbered_lines
from raycap.errors import RaycapError
from raycap.storage import Location

_DELIMITERS = "\t,;|"
_FIRST_LINES = 30
_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')


class Header(NamedTuple):
    line: int  # The rows begin after it.
    delimiter: str
    names: list[str]


def has_header(text: str, config: DataConfig) -> bool:
    return _header_by_names(_first_lines(text, config), config) is not None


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
    sample = [_row(names, row.cells) for row in rows[: columns.SAMPLE_ROWS] if row.cells]
    chosen = columns.choose_columns(table, sample, config, names)
    if any("\n" in cell for row in rows for cell in row.cells or ()):
        plain = list(map(columns.column_key, names))
        image = next(plain.index(name) for name in chosen.image if name in plain)
        rows = _nonempty_rows(text, header, detector := StrayQuoteDetector(header.delimiter, image))
        table.warnings += detector.warnings(file)
    for number, cells in rows:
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
            table.add(columns.row_to_entry(_row(names, cells), chosen), where)
    return table


def _nonempty_rows(
    text: str, header: Header, detector: StrayQuoteDetector | None = None
) -> list[Line]:
    lines = read_rows(text.split("\n"), header.line, header.delimiter, detector)
    return [row for row in lines if row.cells is None or any(map(str.strip, row.cells))]


def _row(names: list[str], cells: list[str]) -> dict[str, Any]:
    pairs = zip(names, cells, strict=False)
    return {name: _parse_cell(cell) for name, cell in pairs if cell.strip()}


def _parse_cell(cell: str) -> str | list[str]:
    """Parse the lists that pandas writes: ['a', 'b'] for a list and ['a' 'b'] for an array."""
    if cell.startswith(("['", '["')) and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError):
            if not _LITERAL.sub("", cell[1:-1]).strip(", \n"):
                return [ast.literal_eval(text) for text in _LITERAL.findall(cell)]
    return cell


def find_header(text: str, config: DataConfig) -> Header | None:
    lines = _first_lines(text, config)
    widest = max(lines, key=lambda line: (_width(line), -line.line), default=None)
    # Fall back on the widest line, so that the error can list the columns to choose from.
    return _header_by_names(lines, config) or _header_by_content(lines) or widest


def _first_lines(text: str, config: DataConfig) -> list[Header]:
    """The candidate headers: each of the first lines, split by each delimiter that it contains."""
    lines = itertools.islice(numbered_lines(text[:65536]), _FIRST_LINES)
    delimiters = "\t" if config.format == "tsv" else _DELIMITERS
    headers = (Header(n, d, split_line(line, d)) for n, line in lines for d in delimiters)
    return [line for line in headers if _width(line) > 1]


def _width(line: Header) -> int:
    return sum(bool(cell.strip()) for cell in line.names)


def _header_by_names(lines: list[Header], config: DataConfig) -> Header | None:
    best = min(lines, key=lambda line: columns.match_header(line.names, config), default=None)
    return best if best and columns.match_header(best.names, config) < MatchLevel.GUESSED else None


def _header_by_content(lines: list[Header]) -> Header | None:
    """The line above the first that names an image. Without one, the columns are numbered."""

    def names_an_image(line: Header) -> bool:
        return any(columns.is_image_name(c) and not set(c) & set(_DELIMITERS) for c in line.names)

    if not (first := next(filter(names_an_image, lines), None)):
        return None
    alike = [line for line in lines if line.delimiter == first.delimiter]
    if above := [line for line in alike if line.line < first.line]:
        return above[-1]
    width = statistics.mode(len(line.names) for line in alike)
    return Header(first.line - 1, first.delimiter, [str(n + 1) for n in range(width)])
