"""The rows of results in a CSV or TSV table, or in lines of an id and a caption."""

import ast
import contextlib
import itertools
import re
from typing import Any

from raycap.data.sources.formats.own_tables import is_guarded, unguard
from raycap.data.sources.formats.quoting import StrayQuoteDetector, read_rows, split_line
from raycap.errors import RaycapError
from raycap.metrics.results.columns import (
    CAPTION_FLAG,
    EXPECTED,
    IMAGE_FLAG,
    ResultsOptions,
    Rows,
    looks_like_id,
    names_caption,
    names_image,
)

_DELIMITERS = "\t,;|"
_FIRST_LINES = 30


def text_rows(file: object, text: str, options: ResultsOptions) -> Rows:
    lines = text.split("\n")
    filled = (pair for pair in enumerate(lines) if pair[1].strip(f' "{_DELIMITERS}'))
    first = [(index, line[: 1 << 16]) for index, line in itertools.islice(filled, _FIRST_LINES)]
    for (index, line), delimiter in itertools.product(first, _DELIMITERS):
        names = [name.strip() for name in split_line(line, delimiter)]
        is_header = names_image(names, options) and names_caption(names, options)
        if is_header and not all(map(str.isdecimal, names)):
            return _table(file, lines, index + 1, delimiter, names, options)
    for place, (index, line) in enumerate(first):
        if not (delimiter := _delimiter(line)):
            continue
        # A header with other names than the usual is the line above the first id.
        for above, header in first[max(place - 1, 0) : place]:
            names = [name.strip() for name in split_line(header, delimiter)]
            if delimiter != " " and sum(map(bool, names)) > 1:
                return _table(file, lines, above + 1, delimiter, names, options)
        return _without_header(file, lines, index, delimiter)
    if first and all("\t" in line for _, line in first):
        return _without_header(file, lines, 0, "\t")
    raise RaycapError(
        f"{file}: holds no results, as no line begins with an image's id or name. {EXPECTED} "
        f"For a table, name its columns with {IMAGE_FLAG} and {CAPTION_FLAG}."
    )


def _delimiter(line: str) -> str:
    """What follows the id that the line begins with. Empty if it begins with none."""
    for delimiter in sorted((d for d in _DELIMITERS if d in line), key=line.index):
        cell = "".join(split_line(line, delimiter)[:1]).strip()
        if looks_like_id(cell) and (delimiter == "\t" or "\t" not in line):
            return delimiter
    words = line.split(maxsplit=1)
    return " " if words[1:] and looks_like_id(words[0]) else ""


def _table(
    file: object,
    lines: list[str],
    start: int,
    delimiter: str,
    names: list[str],
    options: ResultsOptions,
) -> Rows:
    while not names[-1]:  # A spreadsheet pads the header to its widest row.
        names.pop()
    if len(set(filter(None, names))) < sum(map(bool, names)):
        raise RaycapError(f"{file}:{start}: two columns have the same name. Rename one.")
    image = next((at for at, name in enumerate(names) if names_image([name], options)), 0)
    rows, guarded = [], is_guarded(names)
    for number, cells in _cells(file, lines, start, delimiter, image):
        if any(map(str.strip, cells[len(names) :])):
            raise RaycapError(
                f"{file}:{number}: has {len(cells)} cells under {len(names)} headings. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        values = map(_parsed, map(unguard, cells) if guarded else cells)
        rows.append((f"line {number}", dict(zip(names, values, strict=False))))
    return rows


def _without_header(file: object, lines: list[str], start: int, delimiter: str) -> Rows:
    """The columns are called 1, 2 and so on."""
    if delimiter == " ":
        numbered = enumerate(lines[start:], start + 1)
        rows = [(number, line.split(maxsplit=1)) for number, line in numbered if line.strip()]
    else:
        rows = _cells(file, lines, start, delimiter, 0)
    # Rows of unequal width have captions that hold the delimiter, without quotes.
    is_ragged = len({len(cells) for _, cells in rows}) > 1 and delimiter != "\t"
    found = []
    for number, (image, *cells) in rows:
        if is_ragged and cells[1:] and not lines[number - 1].endswith(delimiter):
            cells = [lines[number - 1].partition(delimiter)[2]]
        row = [image, *map(_parsed, cells or [""])]
        found.append((f"line {number}", {str(at): cell for at, cell in enumerate(row, 1)}))
    return found


def _cells(
    file: object, lines: list[str], start: int, delimiter: str, image: int
) -> list[tuple[int, list[str]]]:
    rows = []
    for number, cells in read_rows(lines, start, delimiter, StrayQuoteDetector(delimiter, image)):
        if cells is None:
            raise RaycapError(
                f"{file}:{number}: its quotes do not pair up. "
                'Quote the whole cell, and write a quote inside it as "".'
            )
        if any(map(str.strip, cells)):
            rows.append((number, cells))
    return rows


def _parsed(cell: str) -> Any:
    """pandas writes the list that `batch_decode` returns as ['a dog']."""
    if len(cell) < 1 << 16 and re.fullmatch(r"""\[\{?['"].*\]""", cell, re.DOTALL):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell
