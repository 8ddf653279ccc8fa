"""CSV and TSV tables, with or without a header.

The csv module alone lets one stray quote swallow all the rows up to the next. Here it spoils at
most its own row.
"""

import ast
import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raycap.data.image_names import is_image_name
from raycap.data.images import has_image_extension
from raycap.data.nested import steps_of
from raycap.data.readers import columns
from raycap.data.readers.rows import PlacedRows, Rows, TableOptions, first_lines, numbered_lines
from raycap.data.readers.table import MatchLevel, NotCaptions
from raycap.data.readers.values import column_key, is_id, is_prose, mostly
from raycap.data.review import is_review
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

_DELIMITERS = "\t,;|"
_FIRST_LINES, _FIRST_CHARACTERS = 30, 1 << 18
_LITERAL = re.compile(r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"')
_LIST = re.compile(rf"\[(?:(?:{_LITERAL.pattern})[, \n]*+)++\]")
# A spreadsheet runs such a cell. Apostrophes count too, so that escaping can be undone, and so
# does \n, which reading makes of \r.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")

# csv's limit would stop the whole file. MAX_CAPTION_LENGTH is lower, and rejects only the row.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


class Header(NamedTuple):
    line: int  # The rows begin after it.
    delimiter: str
    names: list[str]
    is_missing: bool = False  # Then the columns are numbered.


_Line = tuple[int, list[str] | None]  # Its number, and its cells unless its quotes do not pair up.
_StrayTest = Callable[[list[str], int], bool]  # Of a row of several lines, and its first's index.


def read_delimited(file: Location, text: str, options: TableOptions) -> Rows:
    if not (header := find_header(text, options)):
        raise RaycapError(f"{file}: has no line of two cells or more, so it is no table.")
    names = [name.strip() for name in header.names]
    while not names[-1]:  # A spreadsheet pads the header to its widest row.
        names.pop()
    # An unrelated table must not stop the search for captions in a folder.
    is_usual = columns.match_header(names, options) is MatchLevel.EXACT
    error = RaycapError if is_usual else NotCaptions
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise error(f"{file}: has two columns called '{repeated[0]}'. Rename one.")
    lines = _nonempty_lines(file, text.split("\n"), header, options)
    # In a table that raycap did not write, an apostrophe is part of the user's text.
    keys = list(map(column_key, names))
    is_escaped = is_review(keys) or bool({"confidence", "stamp"} & {*keys})
    # And in one that it did, a caption that looks like a list is one text.
    parse = str if is_review(keys) else _parse_cell

    def read(_: object) -> PlacedRows:
        for number, cells in lines:
            if cells is None or any(map(str.strip, cells[len(names) :])):
                yield f"{file}:{number}", _unreadable(cells, names, header.delimiter)
                continue
            pairs = zip(names, map(unescape_formula, cells) if is_escaped else cells, strict=False)
            yield f"{file}:{number}", {name: parse(x) for name, x in pairs if x.strip()}

    has_ids = header.is_missing and not any(map(is_image_name, (lines and lines[0][1]) or ()))
    kind = "TSV table" if header.delimiter == "\t" else "CSV table"
    return Rows(
        file, kind, options, read, names, MatchLevel.INFERRED if has_ids else MatchLevel.EXACT
    )


def escape_formula(cell: str) -> str:
    """The cell as a spreadsheet takes it for text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _parse_cell(cell: str) -> str | list[str]:
    """Parse the lists that pandas writes: ['a', 'b'] for a list and ['a' 'b'] for an array."""
    if cell.startswith(("['", '["')) and _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(text) for text in _LITERAL.findall(cell)]
    return cell


def _unreadable(cells: list[str] | None, names: list[str], delimiter: str) -> BadSample:
    if cells is None:
        return BadSample(
            'its quotes do not pair up. Quote the whole cell, and write a quote inside it as ""'
        )
    return BadSample(
        f"has {len(cells)} cells under {len(names)} headings. "
        f"Put quotes around text that holds {delimiter!r}"
    )


def has_usual_header(text: str, options: TableOptions) -> bool:
    return _header_by_names(_header_candidates(text, options), options) is not None


def find_header(text: str, options: TableOptions) -> Header | None:
    lines = _header_candidates(text, options)
    widest = max(lines, key=lambda line: (_width(line), -line.line), default=None)
    # Fall back on the widest line, so that the error can list the columns to choose from.
    return _header_by_names(lines, options) or _header_by_content(lines, text) or widest


def _header_candidates(text: str, options: TableOptions) -> list[Header]:
    """Each of the first lines, split by each delimiter that it contains."""
    lines = itertools.islice(numbered_lines(text[:_FIRST_CHARACTERS]), _FIRST_LINES)
    delimiters = "\t" if options.format == "tsv" else _DELIMITERS
    headers = (Header(n, d, _split_line(line, d)) for n, line in lines for d in delimiters)
    # A first row whose text is empty is no title.
    return [one for one in headers if _width(one) > 1 or (one.names[1:] and _is_key(one.names[0]))]


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _width(line: Header) -> int:
    return sum(bool(cell.strip()) for cell in line.names)


def _is_key(cell: str) -> bool:
    """Whether it is a file name, or an id with a digit, which a heading hardly has."""
    return _is_lone_name(cell) or (is_id(cell) and bool(re.search(r"\d", cell)))


def _is_lone_name(cell: str) -> bool:
    return is_image_name(cell) and not set(cell) & set(_DELIMITERS)


def _header_by_names(lines: list[Header], options: TableOptions) -> Header | None:
    if options.named and all(map(str.isdecimal, options.named)):  # Numbers in a row are no names.
        lines = [line for line in lines if all(map(str.isdecimal, filter(None, line.names)))]
    levels = [(columns.match_header(line.names, options), line.line) for line in lines]
    if not levels or min(levels)[0] >= MatchLevel.GUESSED:
        return None
    return lines[levels.index(min(levels))]


def _header_by_content(lines: list[Header], text: str) -> Header | None:
    """The line above the first that reads as a row. Without one, the columns are numbered."""
    with_image = (line for line in lines if any(map(_is_lone_name, line.names)))
    if not (first := next(with_image, None) or _first_row(lines, 3) or _first_row(lines, 2)):
        return None
    alike = [line for line in lines if line.delimiter == first.delimiter]
    if above := [line for line in alike if line.line < first.line and _width(line) > 1]:
        named = [line for line in above if any(map(columns.is_image_heading, line.names))]
        return (named or above)[-1]
    width = statistics.mode(len(line.names) for line in alike)
    raw = first_lines(text[:_FIRST_CHARACTERS], _FIRST_LINES)
    # If a space follows the first comma too, only the rows' widths can tell cells from prose.
    is_spaced = raw[-1].partition(first.delimiter)[2].startswith(" ")
    is_even = is_spaced and all(len(line.names) == width for line in alike)
    if not is_even and mostly(raw, lambda line: _id_and_text(line, first.delimiter)):
        width = 2
    return Header(first.line - 1, first.delimiter, [str(n + 1) for n in range(width)], True)


def _first_row(lines: list[Header], words: int) -> Header | None:
    """The first of the lines with an id, as most of those from there on have.

    An id without a digit needs a text of so many words beside it, to tell it from a heading.
    """

    def is_row(line: Header, at: int) -> bool:
        name = line.names[at] if at < len(line.names) else ""
        if not is_id(name) or columns.is_image_heading(name):
            return False
        texts = filter(is_prose, line.names)
        return _is_key(name) or any(len(text.split()) >= words for text in texts)

    for line in sorted(lines, key=lambda line: (line.line, not is_id(line.names[0]))):
        following = [one for one in lines if one.line >= line.line]
        at = next((at for at, cell in enumerate(line.names) if is_id(cell)), 0)
        rows = sum(is_row(one, at) for one in following if one.delimiter == line.delimiter)
        if is_row(line, at) and 2 * rows > len({one.line for one in following}):
            return line
    return None


def _id_and_text(line: str, delimiter: str) -> list[str] | None:
    """The line's two cells, if all further commas are prose's: before a space, or in a number."""
    name, _, text = line.partition(delimiter)
    is_text = delimiter in ",;" and not re.search(rf'{delimiter}(?! |\d\d\d\b)|^ *"', text)
    has_id = is_id(name) or is_image_name(name)
    return [name, text.lstrip(" ")] if is_text and has_id else None


def _nonempty_lines(
    file: Location, raw: list[str], header: Header, options: TableOptions
) -> list[_Line]:
    def is_stray(cells: list[str], index: int) -> bool:
        verdict = _holds_rows(cells, raw[index], _image_place(header, cells, options), header)
        if verdict is None and options.is_strict and options.format not in ("csv", "tsv"):
            trust = "save the table as JSON" if options.is_results else "add --format csv"
            raise RaycapError(
                f"{file}:{index + 1}: a quote runs over lines that may be rows. If it is a stray "
                f'one, quote its cell and write it as "". If the cell has several lines, {trust}.'
            )
        return bool(verdict)

    lines = split_lines(raw, header.line, header.delimiter, is_stray)
    if header.is_missing and len(header.names) == 2:
        for at, (number, cells) in enumerate(lines):
            if cells and len(cells) > 2:
                lines[at] = number, _id_and_text(raw[number - 1], header.delimiter) or cells
    return [line for line in lines if line[1] is None or any(map(str.strip, line[1]))]


def _image_place(header: Header, cells: list[str], options: TableOptions) -> int:
    """Which cell of a row names its image, as far as can be told before the columns are chosen."""
    names = list(map(column_key, header.names))
    stated = options.image_column or ""
    places = itertools.chain(
        (
            names.index(name)
            for name in (column_key(stated), *steps_of(stated)[:1])
            if name in names and name
        ),
        (at for at, cell in enumerate(cells) if _is_lone_name(cell) and "\n" not in cell),
        (at for at, name in enumerate(names) if columns.is_image_heading(name)),
    )
    return next(places, 0)


def _holds_rows(cells: list[str], first_line: str, image: int, header: Header) -> bool | None:
    """Whether two stray quotes have merged rows into one of these cells. None if that is unsure."""
    own = cells[image].strip() if image < len(cells) else ""
    if "\n" in own:
        return True
    # Prose has a space after its commas. A row has one only if this file's rows do.
    gap = f"{header.delimiter} "
    are_rows_spaced = gap in first_line.partition('"')[0]
    may_hold_rows = False
    for name, line in _inner_rows(cells, image, header.delimiter):
        if _is_same_kind(name, own):
            is_spaced = header.delimiter in ",;" and f"{name}{gap}" in line
            is_word = name.isalpha()
            if not is_spaced or (are_rows_spaced and not is_word):
                return True
            may_hold_rows |= are_rows_spaced or not is_word
    # Taken for text, a quote that protects a delimiter would leave its row with too many cells.
    return None if may_hold_rows and first_line.count(header.delimiter) < len(cells) else False


def _inner_rows(cells: list[str], image: int, delimiter: str) -> Iterator[tuple[str, str]]:
    """Read each line inside a cell as a row: yield its image cell and the line."""
    for column, cell in enumerate(cells):
        lines = cell.split("\n")
        before = image < column
        for line in lines[1:] if before else lines[:-1]:
            parts = line.split(delimiter)
            if len(parts) > (column if before else len(cells) - 1 - column):
                place = image if before else len(parts) - len(cells) + image
                yield "".join(parts[place : place + 1]).strip(), line


def _is_same_kind(name: str, own: str) -> bool:
    """Whether both are file names, numbers, words or other ids, and `name` has no more words."""
    kinds = {(has_image_extension(one), one.isdecimal(), one.isalpha()) for one in (name, own)}
    is_name = has_image_extension(name) or re.fullmatch(r"[\w/-]+", name)
    return len(kinds) == 1 and bool(is_name) and name.count(" ") <= own.count(" ")


def split_lines(lines: list[str], start: int, delimiter: str, is_stray: _StrayTest) -> list[_Line]:
    """Parse `lines[start:]`. If quotes do not pair up and no row needs them, they are text."""
    rows = list(_parse_strict(lines, start, delimiter, is_stray))

    def needs_quotes(line: str, cells: list[str]) -> bool:
        protect = any(delimiter in cell or "\n" in cell for cell in cells)
        return protect or line.startswith('"') or ('""' in line and '""' not in str(cells))

    are_paired = all(cells is not None for _, cells in rows)
    if are_paired or any(needs_quotes(lines[n - 1], cells) for n, cells in rows if cells):
        return rows
    return [
        (number, [cell.lstrip(" ") for cell in line.split(delimiter)])
        for number, line in enumerate(lines[start:], start + 1)
    ]


def _parse_strict(
    lines: list[str], start: int, delimiter: str, is_stray: _StrayTest
) -> Iterator[_Line]:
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
                if end - start > 1 and is_stray(cells, start):
                    raise csv.Error
                yield start + 1, cells
                start = end
        except csv.Error:
            single_until = max(single_until, first + reader.line_num - 1)
            yield start + 1, _parse_lenient(lines[start], delimiter)
            start += 1


def _parse_lenient(line: str, delimiter: str) -> list[str] | None:
    """Parse a line with spaces after a closing quote, or with backslash escapes as Spark writes."""
    tidied = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line.replace('\\"', '""'))
    try:
        return next(csv.reader([tidied], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
