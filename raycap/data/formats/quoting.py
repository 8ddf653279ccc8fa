"""The rows of CSV text, in which a stray quote costs at most its own row."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from raycap.data.images import EXTENSIONS

# A caption's own limit is far lower, and rejects its row alone.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))
_ENDING = rf"\.(?:{'|'.join(sorted(EXTENSIONS))})"


class Line(NamedTuple):
    number: int
    cells: list[str] | None  # None if its quotes do not pair up.


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_rows(lines: list[str], start: int, delimiter: str) -> list[Line]:
    """From `lines[start]` on. Where quotes neither pair up nor are needed, they are text."""
    rows = list(_quoted(lines, start, delimiter))
    if all(row.cells is not None for row in rows) or _uses_quotes(rows, lines, delimiter):
        return rows
    return [
        Line(number, [cell.lstrip(" ") for cell in line.split(delimiter)])
        for number, line in enumerate(lines[start:], start + 1)
    ]


def _quoted(lines: list[str], start: int, delimiter: str) -> Iterator[Line]:
    gap = re.escape(delimiter)
    # Two stray quotes pair up, and make one cell of the rows between them.
    swallowed = re.compile(rf"\n.*{_ENDING} *{gap}|{gap}[^ \n{gap}]*{_ENDING}\n", re.IGNORECASE)
    while start < len(lines):
        first, rest = start, (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = first + reader.line_num
                if end - start > 1 and any(map(swallowed.search, cells)):
                    raise csv.Error
                yield Line(start + 1, cells)
                start = end
        except csv.Error:
            yield Line(start + 1, _loosely_quoted(lines[start], delimiter))
            start += 1


def _loosely_quoted(line: str, delimiter: str) -> list[str] | None:
    """With spaces after a closing quote, or with a backslash before a quote as Spark writes."""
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
