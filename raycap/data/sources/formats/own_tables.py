"""The tables that `raycap caption --out` and the server's page write."""

import re
from collections.abc import Iterable

from raycap.data.sources.formats.cells import column_key

COLUMNS = ("image", "caption", "confidence", "calibrated", "keywords")
# A spreadsheet runs such a cell. Apostrophes count too, so that the guard can be undone, and so
# does \n, which reading makes of \r.
_FORMULA = re.compile(r"'*[=+\-@\t\r\n]")


def guard(cell: str) -> str:
    """The cell as a spreadsheet takes it for text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguard(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def is_guarded(names: Iterable[str]) -> bool:
    """In any other table, an apostrophe is the user's own text."""
    return "confidence" in map(column_key, names)
