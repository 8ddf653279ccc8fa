"""The tables that `raycap caption --out` and the server's page write."""

import re
from collections.abc import Iterable

from raycap.data.images import has_image_extension
from raycap.data.sources.formats.cells import column_key
from raycap.data.sources.formats.table import CaptionTable
from raycap.storage import Location, thread_map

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


def locate_elsewhere(table: CaptionTable) -> None:
    """Find the images that `caption --out` named in full, as they lie outside the table's folder.

    No other table may lead out of its folder, nor may one on the web or the hub, and none makes
    raycap call a web server.
    """
    if not table.file.uri.startswith(("/", "s3://")):
        return
    named = [
        (record, Location(name))
        for name, record in table.records.items()
        if name.startswith(("/", "s3://")) and has_image_extension(name)
        if record.image is None and "calibrated" in record.entry.fields
    ]
    there = thread_map(Location.is_file, (file for _, file in named))
    found = [pair for pair, exists in zip(named, there, strict=True) if exists]
    for record, file in found:
        record.image = file
    table.warnings += [
        f"{len(found):,} images, such as {file}, are read from outside the table's folder."
        for _, file in found[:1]
    ]
