"""A JSON Lines table: a row for each image, or for each caption."""

import contextlib
import json
from typing import Any

from raycap.data.formats.rows import entry_of, has_columns
from raycap.data.formats.table import CaptionTable, numbered_lines
from raycap.data.samples import BadSample
from raycap.storage import Location


def matches(text: str) -> bool:
    """Whether one of the first lines is a whole object with an image and a caption."""
    for line in text.lstrip().split("\n", 10)[:10]:
        with contextlib.suppress(BadSample):
            if has_columns(_object(line)):
                return True
    return False


def read(file: Location, text: str) -> CaptionTable:
    table = CaptionTable(file, "JSON Lines")
    for number, line in numbered_lines(text):
        with table.row(where := f"{file}:{number}"):
            table.add(entry_of(_object(line)), where)
    return table


def _object(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON: {error}") from error
    if not isinstance(row, dict):
        raise BadSample("not a JSON object")
    return row
