"""The rows of CSV text, in which a stray quote costs at most its own row."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raycap.data.images import has_image_extension
from raycap.storage import Location

# A caption's own limit is far lower, and rejects its row alone.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


class Line(NamedTuple):
    number: int
    cells: list[str] | None  # None if its quotes do not pair up.


@dataclass
class Swallowing:
    """Tells a cell of several lines from the rows that two stray quotes make one cell of."""

    delimiter: str
    image: int  # The column of images.
    doubtful: list[int] = field(default_factory=list)  # Lines where such a cell begins.

    def has_rows(self, cells: list[str], number: int, first_line: str) -> bool:
        own = cells[self.image].strip() if self.image < len(cells) else ""
        found = [(name, line) for name, line in self._as_rows(cells) if _may_be_like(name, own)]
        self.doubtful += [number] * bool(found)
        # Prose has a space after its commas, and rows only where this one has.
        gap = f"{self.delimiter} "
        spaced = gap in first_line.partition('"')[0] or self.delimiter not in ",;"
        return "\n" in own or any(
            _alike(name, own) and (spaced or f"{name}{gap}" not in line) for name, line in found
        )

    def warnings(self, file: Location) -> list[str]:
        return [
            f"{file}:{number}: a quote runs over lines that look like rows, so it may be a stray "
            'one. Check with `raycap inspect --list`. In a quoted cell, write a quote as "".'
            for number in self.doubtful[:1]
        ]

    def _as_rows(self, cells: list[str]) -> Iterator[tuple[str, str]]:
        """The lines inside cells that have a part where a row has its image, with that part."""
        for column, cell in enumerate(cells):
            lines, before = cell.split("\n"), self.image < column
            for line in lines[1:] if before else lines[:-1]:
                parts = line.split(self.delimiter)
                if len(parts) > (column if before else len(cells) - 1 - column):
                    place = self.image if before else len(parts) - len(cells) + self.image
                    yield "".join(parts[place : place + 1]).strip(), line


def _may_be_like(name: str, own: str) -> bool:
    """A file name, or where the row has an id, any one word."""
    is_id = re.fullmatch(r"[\w/-]+", name) and not has_image_extension(own)
    return has_image_extension(name) or bool(is_id)


def _alike(name: str, own: str) -> bool:
    """Both are file names, or numbers, or ids with digits; and `name` has no more words."""
    kinds = {(has_image_extension(one), one.isdecimal()) for one in (name, own)}
    return len(kinds) == 1 and not name.isalpha() and name.count(" ") <= own.count(" ")


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_rows(
    lines: list[str], start: int, delimiter: str, swallowing: Swallowing | None
) -> list[Line]:
    """From `lines[start]` on. Where quotes neither pair up nor are needed, they are text."""
    rows = list(_quoted(lines, start, delimiter, swallowing))
    if all(row.cells is not None for row in rows) or _uses_quotes(rows, lines, delimiter):
        return rows
    return [
        Line(number, [cell.lstrip(" ") for cell in line.split(delimiter)])
        for number, line in enumerate(lines[start:], start + 1)
    ]


def _quoted(
    lines: list[str], start: int, delimiter: str, swallowing: Swallowing | None
) -> Iterator[Line]:
    while start < len(lines):
        first, rest = start, (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = first + reader.line_num
                if (
                    end - start > 1
                    and swallowing
                    and swallowing.has_rows(cells, start + 1, lines[start])
                ):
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
