"""JSON tables: JSON Lines, a list of rows, or a mapping from each image to its captions."""

import contextlib
import itertools
import json
from typing import Any

from raycap.config import DataConfig
from raycap.data.samples import BadSample
from raycap.data.sources.formats import columns
from raycap.data.sources.formats.columns import SAMPLE_ROWS, Row, choose_columns, row_to_entry
from raycap.data.sources.formats.table import CaptionTable, MatchLevel, NotCaptions, numbered_lines
from raycap.storage import Location


def matches(text: str, config: DataConfig) -> bool:
    """Whether the first lines are whole objects: several, or one with an image and a caption."""
    lines = text.lstrip().split("\n", 10)[:10]
    if lines[0].strip() in ("[", "{"):
        return False
    rows, filled = _objects(lines), sum(bool(line.strip()) for line in lines)
    usual = any(columns.match_header(row, config) is MatchLevel.EXACT for row in rows)
    return usual or len(rows) > max(filled / 2, 1)


def read(file: Location, text: str, config: DataConfig) -> CaptionTable:
    table = CaptionTable(file, "JSON Lines")
    first = [line for _, line in itertools.islice(numbered_lines(text), SAMPLE_ROWS)]
    chosen = choose_columns(table, _objects(first), config)
    for number, line in numbered_lines(text):
        with table.row(where := f"{file}:{number}"):
            table.add(row_to_entry(_object(line), chosen), where)
    return table


def read_json(file: Location, text: str, content: Any, config: DataConfig) -> CaptionTable:
    table, rows = CaptionTable(file, "JSON table", match=MatchLevel.LIKELY), _rows(text, content)
    if not (sample := [row for row in rows[:SAMPLE_ROWS] if isinstance(row, dict)]):
        raise NotCaptions(f"{file}: holds no list of rows, and no captions of a known format.")
    chosen = choose_columns(table, sample, config)
    for index, row in enumerate(rows):
        with table.row(where := f"{file}: entry {index}"):
            if not isinstance(row, dict):
                raise BadSample("not a JSON object")
            table.add(row_to_entry(row, chosen), where)
    return table


def _rows(text: str, content: Any) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if any(map(columns.is_image_name, itertools.islice(content, 10))):
        return [
            {"file_name": name} | (value if isinstance(value, dict) else {"captions": value})
            for name, value in _pairs(text)
        ]
    lists = [rows for rows in content.values() if isinstance(rows, list) and rows]
    return lists[0] if len(lists) == 1 else []  # As in {"data": [...]}.


def _pairs(text: str) -> list[tuple[str, Any]]:
    """The outermost object's key-value pairs, including repeated keys, which a dict would lose."""
    outermost: list[tuple[str, Any]] = []

    def keep(pairs: list[tuple[str, Any]]) -> Row:
        outermost[:] = pairs  # The outermost object is the last to be parsed.
        return dict(pairs)

    json.loads(text, object_pairs_hook=keep)
    return outermost


def _objects(lines: list[str]) -> list[Row]:
    rows = []
    for line in lines:
        with contextlib.suppress(BadSample):
            rows.append(_object(line))
    return rows


def _object(line: str) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON: {error}") from error
    if not isinstance(row, dict):
        raise BadSample("not a JSON object")
    return row
