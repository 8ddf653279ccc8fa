"""CSV and TSV tables, with or without a header: a row for each image, or for each caption.

The csv module alone lets one stray quote swallow all the rows up to the next. Here it spoils at
most its own row.
"""

import ast
import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raycap.config import DataConfig
from raycap.data.cleaning import Cleaner
from raycap.data.image_names import is_image_name
from raycap.data.images import has_image_extension
from raycap.data.nested import steps_of
from raycap.data.readers import columns
from raycap.data.readers.columns import column_key, mostly
from raycap.data.readers.rows import RowReader
from raycap.data.readers.table import (
    CaptionTable,
    MatchLevel,
    NotCaptions,
    first_lines,
    numbered_lines,
)
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"')
_LIST = re.compile(rf"\[(?:(?:{_LITERAL.pattern})[, \n]*+)++\]")

DELIMITERS = "\t,;|"
FIRST_LINES = 30
UNPAIRED_QUOTES = (
    'its quotes do not pair up. Quote the whole cell, and write a quote inside it as ""'
)

# csv's limit would stop the whole file. MAX_CAPTION_LENGTH is lower, and rejects only the row.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))

# Those of the tables that `raycap caption --out` and the server's page write.
DELIVERED_COLUMNS = ("image", "caption", "confidence", "calibrated", "keywords")
# A spreadsheet runs such a cell. Apostrophes count too, so that escaping can be undone, and so
# does \n, which reading makes of \r.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")


class _Header(NamedTuple):
    line: int  # The rows begin after it.
    delimiter: str
    names: list[str]
    numbered: bool = False  # The file has no header.


class Line(NamedTuple):
    number: int
    cells: list[str] | None  # None if its quotes do not pair up.


@dataclass
class StrayQuoteDetector:
    """Tells a real multi-line cell from rows that two stray quotes have merged into one cell."""

    delimiter: str
    image: int  # The index of the image column.
    suspect_lines: list[int] = field(default_factory=list)  # Lines where a suspect cell begins.

    def has_rows(self, cells: list[str], number: int, first_line: str) -> bool:
        row_image = cells[self.image].strip() if self.image < len(cells) else ""
        found = [
            (name, line) for name, line in self._as_rows(cells) if _may_be_image(name, row_image)
        ]
        if found:
            self.suspect_lines.append(number)
        # Prose has a space after its commas. A row has one only if this file's rows do.
        gap = f"{self.delimiter} "
        spaced = gap in first_line.partition('"')[0] or self.delimiter not in ",;"
        return "\n" in row_image or any(
            _same_kind(name, row_image) and (spaced or f"{name}{gap}" not in line)
            for name, line in found
        )

    def warnings(self, file: Location) -> list[str]:
        if not self.suspect_lines:
            return []
        return [
            f"{file}:{self.suspect_lines[0]}: a quote runs over lines that look like rows, so it "
            "may be a stray one. Check with `raycap inspect --list`. In a quoted cell, write a "
            'quote as "".'
        ]

    def _as_rows(self, cells: list[str]) -> Iterator[tuple[str, str]]:
        """Read each line inside a multi-line cell as a row: yield its image cell and the line."""
        for column, cell in enumerate(cells):
            lines = cell.split("\n")
            before = self.image < column
            for line in lines[1:] if before else lines[:-1]:
                parts = line.split(self.delimiter)
                if len(parts) > (column if before else len(cells) - 1 - column):
                    place = self.image if before else len(parts) - len(cells) + self.image
                    yield "".join(parts[place : place + 1]).strip(), line


def read_delimited(file: Location, text: str, config: DataConfig) -> CaptionTable:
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
    table = CaptionTable(
        file, "TSV table" if header.delimiter == "\t" else "CSV table", cleaner=Cleaner.of(config)
    )
    rows = _nonempty_rows(text, header)
    first_cells = rows[0].cells if rows else None
    if header.numbered and not any(map(is_image_name, first_cells or ())):
        table.match = MatchLevel.INFERRED
    parse = _parse_escaped if has_escaped_formulas(names) else _parse_cell
    sample = [_row(names, row.cells, parse) for row in rows[: columns.SAMPLE_ROWS] if row.cells]
    chosen = columns.choose_columns(table, sample, config, names)
    if any("\n" in cell for row in rows for cell in row.cells or ()):
        plain = list(map(column_key, names))
        roots = (root for name in chosen.image for root in (name, *steps_of(name)[:1]))
        image = next((plain.index(name) for name in roots if name in plain), 0)
        detector = StrayQuoteDetector(header.delimiter, image)
        rows = _nonempty_rows(text, header, detector)
        table.warnings += detector.warnings(file)
    reader = RowReader(table, chosen, config)
    for number, cells in table.counted(rows):
        with table.row(where := f"{file}:{number}"):
            if cells is None:
                raise BadSample(UNPAIRED_QUOTES)
            if cause := surplus_cells(cells, names, header.delimiter):
                raise BadSample(cause)
            reader.add(_row(names, cells, parse), where)
    return table


def surplus_cells(cells: list[str], names: list[str], delimiter: str) -> str | None:
    """The cause for rejecting a row that has more cells than the header, or else None."""
    if not any(map(str.strip, cells[len(names) :])):
        return None
    return (
        f"has {len(cells)} cells under {len(names)} headings. "
        f"Put quotes around text that holds {delimiter!r}"
    )


def _nonempty_rows(
    text: str, header: _Header, detector: StrayQuoteDetector | None = None
) -> list[Line]:
    raw = text.split("\n")
    lines = read_rows(raw, header.line, header.delimiter, detector)
    if header.numbered and len(header.names) == 2:
        lines = [_whole_caption(row, raw[row.number - 1], header.delimiter) for row in lines]
    return [row for row in lines if row.cells is None or any(map(str.strip, row.cells))]


def _whole_caption(row: Line, line: str, delimiter: str) -> Line:
    if row.cells and len(row.cells) > 2 and (cells := _id_and_text(line, delimiter)):
        return Line(row.number, cells)
    return row


def _row(names: list[str], cells: list[str], parse: Callable[[str], Any]) -> dict[str, Any]:
    pairs = zip(names, cells, strict=False)
    return {name: parse(cell) for name, cell in pairs if cell.strip()}


def _parse_escaped(cell: str) -> str | list[str]:
    return _parse_cell(unescape_formula(cell))


def _parse_cell(cell: str) -> str | list[str]:
    """Parse the lists that pandas writes: ['a', 'b'] for a list and ['a' 'b'] for an array."""
    if cell.startswith(("['", '["')) and _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in _LITERAL.findall(cell)]
    return cell


def has_header(text: str, config: DataConfig) -> bool:
    return _header_by_names(_header_candidates(text, config), config) is not None


def find_header(text: str, config: DataConfig) -> _Header | None:
    lines = _header_candidates(text, config)
    widest = max(lines, key=lambda line: (_width(line), -line.line), default=None)
    # Fall back on the widest line, so that the error can list the columns to choose from.
    return _header_by_names(lines, config) or _header_by_content(lines, text) or widest


def _header_candidates(text: str, config: DataConfig) -> list[_Header]:
    """Each of the first lines, split by each delimiter that it contains."""
    lines = itertools.islice(numbered_lines(text[:65536]), FIRST_LINES)
    delimiters = "\t" if config.format == "tsv" else DELIMITERS
    headers = (_Header(n, d, split_line(line, d)) for n, line in lines for d in delimiters)
    return [line for line in headers if _width(line) > 1]


def _width(line: _Header) -> int:
    return sum(bool(cell.strip()) for cell in line.names)


def _header_by_names(lines: list[_Header], config: DataConfig) -> _Header | None:
    named = [*filter(None, [config.image_column]), *(config.caption_column or ())]
    if named and all(map(str.isdecimal, named)):  # Numbers in a row are no headings.
        lines = [line for line in lines if all(map(str.isdecimal, filter(None, line.names)))]
    best = min(lines, key=lambda line: columns.match_header(line.names, config), default=None)
    return best if best and columns.match_header(best.names, config) < MatchLevel.GUESSED else None


def _header_by_content(lines: list[_Header], text: str) -> _Header | None:
    """The line above the first that reads as a row. Without one, the columns are numbered."""
    first = next(filter(_names_an_image, lines), None) or _first_with_id(lines)
    if not first:
        return None
    alike = [line for line in lines if line.delimiter == first.delimiter]
    if above := [line for line in alike if line.line < first.line]:
        named = [line for line in above if any(map(columns.is_image_heading, line.names))]
        return (named or above)[-1]
    width = statistics.mode(len(line.names) for line in alike)
    raw = first_lines(text[:65536], FIRST_LINES)
    # If a space follows the first comma too, only the rows' widths can tell cells from prose.
    is_spaced = raw[-1].partition(first.delimiter)[2].startswith(" ")
    is_even = is_spaced and all(len(line.names) == width for line in alike)
    if not is_even and mostly(raw, lambda line: _id_and_text(line, first.delimiter)):
        width = 2
    return _Header(first.line - 1, first.delimiter, [str(n + 1) for n in range(width)], True)


def _names_an_image(line: _Header) -> bool:
    return any(is_image_name(cell) and not set(cell) & set(DELIMITERS) for cell in line.names)


def _first_with_id(lines: list[_Header]) -> _Header | None:
    """The first of the rows that have an id and a text, as most of the lines from there on do."""

    def is_row(line: _Header, at: int) -> bool:
        name = line.names[at] if at < len(line.names) else ""
        if not columns.is_id(name) or columns.is_image_heading(name):
            return False
        others = [cell for cell in line.names if columns.is_prose(cell)]
        # A heading may be a word beside two words, but hardly has a digit or a whole sentence.
        return bool(re.search(r"\d", name)) or any(len(cell.split()) > 2 for cell in others)

    for line in sorted(lines, key=lambda line: (line.line, not columns.is_id(line.names[0]))):
        alike = [one for one in lines if one.delimiter == line.delimiter and one.line >= line.line]
        following = {one.line for one in lines if one.line >= line.line}
        at = next((at for at, cell in enumerate(line.names) if columns.is_id(cell)), 0)
        if is_row(line, at) and 2 * sum(is_row(one, at) for one in alike) > len(following):
            return line
    return None


def _id_and_text(line: str, delimiter: str) -> list[str] | None:
    """The line's two cells, if all further commas are prose's: before a space, or in a number."""
    name, _, text = line.partition(delimiter)
    is_text = delimiter in ",;" and not re.search(rf'{delimiter}(?! |\d\d\d\b)|^ *"', text)
    return (
        [name, text.lstrip(" ")]
        if is_text and (columns.is_id(name) or is_image_name(name))
        else None
    )


def _may_be_image(name: str, row_image: str) -> bool:
    """Whether `name` could be an image: a file name, or any word if `row_image` is an id."""
    is_word = re.fullmatch(r"[\w/-]+", name) and not has_image_extension(row_image)
    return has_image_extension(name) or bool(is_word)


def _same_kind(name: str, row_image: str) -> bool:
    """Whether both are file names, numbers or ids with digits, and `name` has no more words."""
    kinds = {(has_image_extension(one), one.isdecimal()) for one in (name, row_image)}
    return len(kinds) == 1 and not name.isalpha() and name.count(" ") <= row_image.count(" ")


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_rows(
    lines: list[str], start: int, delimiter: str, detector: StrayQuoteDetector | None
) -> list[Line]:
    """Parse `lines[start:]`. If quotes do not pair up and no row needs them, they are text."""
    rows = list(_parse_strict(lines, start, delimiter, detector))
    if all(row.cells is not None for row in rows) or _uses_quotes(rows, lines, delimiter):
        return rows
    return [
        Line(number, [cell.lstrip(" ") for cell in line.split(delimiter)])
        for number, line in enumerate(lines[start:], start + 1)
    ]


def _parse_strict(
    lines: list[str], start: int, delimiter: str, detector: StrayQuoteDetector | None
) -> Iterator[Line]:
    # A quote that opens on one of a failed row's lines would run to the same end and fail again,
    # in quadratic time. So up to this line, a row has one line.
    single_until = 0
    while start < len(lines):
        first = start
        stop = start + 1 if start < single_until else len(lines)
        rest = (lines[index] + "\n" for index in range(start, stop))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = first + reader.line_num
                is_multiline = end - start > 1
                if is_multiline and detector and detector.has_rows(cells, start + 1, lines[start]):
                    raise csv.Error
                yield Line(start + 1, cells)
                start = end
        except csv.Error:
            single_until = max(single_until, first + reader.line_num - 1)
            yield Line(start + 1, _parse_lenient(lines[start], delimiter))
            start += 1


def _parse_lenient(line: str, delimiter: str) -> list[str] | None:
    """Parse a line with spaces after a closing quote, or with backslash escapes as Spark writes."""
    tidied = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line.replace('\\"', '""'))
    try:
        return next(csv.reader([tidied], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _uses_quotes(rows: list[Line], lines: list[str], delimiter: str) -> bool:
    def needs_them(row: Line) -> bool:
        line = lines[row.number - 1]
        held = any(delimiter in cell or "\n" in cell for cell in row.cells or ())
        return held or line.startswith('"') or ('""' in line and '""' not in str(row.cells))

    return any(needs_them(row) for row in rows if row.cells)


def escape_formula(cell: str) -> str:
    """The cell as a spreadsheet takes it for text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def has_escaped_formulas(names: Iterable[str]) -> bool:
    """Whether raycap wrote this table. In any other, an apostrophe is part of the user's text."""
    return "confidence" in map(column_key, names)
