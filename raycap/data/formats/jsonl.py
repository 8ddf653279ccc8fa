"""A JSON Lines table: a row for each image, or for each caption."""

import json
from typing import Any

from raycap.data.formats.table import CaptionTable, numbered_lines
from raycap.data.samples import BadSample, Entry, caption_list, split_field
from raycap.storage import Location

_IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
_CAPTION_COLUMNS = ("captions", "caption", "text")


def matches(text: str) -> bool:
    """Whether one of the first lines is a whole object with an image and a caption."""
    for line in text.lstrip().split("\n", 10)[:10]:
        try:
            row = _object(line)
            _take(row, _IMAGE_COLUMNS), _take(row, _CAPTION_COLUMNS)
        except BadSample:
            continue
        return True
    return False


def read(file: Location, text: str) -> CaptionTable:
    table = CaptionTable(file, "JSON Lines")
    for number, line in numbered_lines(text):
        with table.row(where := f"{file}:{number}"):
            table.add(_entry(line), where)
    return table


def _object(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON: {error}") from error
    if not isinstance(row, dict):
        raise BadSample("not a JSON object")
    return row


def _entry(line: str) -> Entry:
    row = _object(line)
    name = _take(row, _IMAGE_COLUMNS)
    if not isinstance(name, str):
        raise BadSample("its image is not a file name")
    captions = caption_list(_take(row, _CAPTION_COLUMNS))
    split = split_field(row.pop("split", None))
    image_id = row.pop("image_id", None)
    return Entry(image_id if isinstance(image_id, int | str) else name, name, captions, split, row)


def _take(row: dict[str, Any], columns: tuple[str, ...]) -> Any:
    keys = {key.strip().lower(): key for key in row}
    for column in columns:
        if column in keys and row[keys[column]] is not None:
            return row.pop(keys[column])
    raise BadSample(f"has none of the fields {', '.join(columns)}")
