"""JSON tables: JSON Lines, or one document with rows somewhere in it.

A document's rows may be in a list, under a key, under splits, or under each image.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from raycap.config import DataConfig
from raycap.data import nested
from raycap.data.cleaning import Cleaner
from raycap.data.image_names import is_image_name
from raycap.data.readers import columns
from raycap.data.readers.columns import Row, mostly
from raycap.data.readers.published import coco_rows
from raycap.data.readers.rows import RowReader
from raycap.data.readers.table import (
    CaptionTable,
    MatchLevel,
    NotCaptions,
    UnclearColumns,
    first_lines,
    numbered_lines,
)
from raycap.data.samples import BadSample, split_from_folder
from raycap.storage import Location

_MAX_LONE_LINE = 1 << 24  # A longer line is a whole document, and is not parsed twice.

_MAX_DEPTH = 4
_MAX_KEYS = 50  # An object with more keys holds rows, not a few parts of a document.
_NO_ROWS = re.compile(r"info|licen[cs]es|categories|rejected|discarded|deleted", re.IGNORECASE)


@dataclass(frozen=True)
class _Rows:
    rows: list[Any]
    config: DataConfig  # With its column flags relative to the rows.
    match: MatchLevel = MatchLevel.LIKELY
    warnings: list[str] = field(default_factory=list)

    def sample(self) -> list[Row]:
        return [row for row in self.rows[: columns.SAMPLE_ROWS] if isinstance(row, dict)]


class RepeatingObject(dict[str, Any]):
    """A JSON object with a repeated key, whose earlier values a dict would lose."""

    pairs: list[tuple[str, Any]]


def is_json(file: Location, text: str) -> bool:
    # A table's title may begin with a bracket too.
    starts_as_json = re.match(r'\s*(\{|\[\s*([\[{"\]\d]|$))', text)
    return bool(starts_as_json) or file.name.lower().endswith(".json")


def is_json_lines(text: str, config: DataConfig) -> bool:
    """Whether the first lines are whole objects: several, or one with an image and a caption."""
    lines = first_lines(text, 10)
    if lines[0].strip() in ("[", "{") or (len(lines) == 1 and len(text) > _MAX_LONE_LINE):
        return False
    rows = _objects(lines)
    if len(lines) == len(rows) == 1:
        values = rows[0].values()
        is_flat = not all(isinstance(value, list | dict) for value in values)
        has_rows = config.caption_column and any(map(nested.is_nested, values))
        is_usual = _is_usual(rows[0], config) and is_flat and not has_rows
        return is_usual or any(map(is_image_name, values))
    return any(_is_usual(row, config) for row in rows) or len(rows) > max(len(lines) / 2, 1)


def read_json_lines(file: Location, text: str, config: DataConfig) -> CaptionTable:
    table = CaptionTable(file, "JSON Lines", cleaner=Cleaner.of(config))
    first = first_lines(text, columns.SAMPLE_ROWS)
    reader = RowReader(table, columns.choose_columns(table, _objects(first), config), config)
    for number, line in table.counted(numbered_lines(text)):
        with table.row(where := f"{file}:{number}"):
            reader.add(_object(line), where)
    return table


def read_json(file: Location, content: Any, config: DataConfig) -> CaptionTable:
    found = _find_rows(file, content, config)
    table = CaptionTable(
        file, "JSON table", match=found.match, warnings=found.warnings, cleaner=Cleaner.of(config)
    )
    if not (sample := found.sample()):
        raise NotCaptions(f"{file}: holds no list of rows, and no captions of a known format.")
    reader = RowReader(table, columns.choose_columns(table, sample, found.config), config)
    for index, row in table.counted(enumerate(found.rows)):
        with table.row(where := f"{file}: entry {index}"):
            if not isinstance(row, dict):
                raise BadSample("not a JSON object")
            reader.add(row, where)
    return table


def _is_usual(row: Row, config: DataConfig) -> bool:
    return columns.match_header(row, config) is MatchLevel.EXACT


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


def keep_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for json.loads."""
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    repeating = RepeatingObject(plain)
    repeating.pairs = pairs
    return repeating


def _find_rows(file: Location, content: Any, config: DataConfig, depth: int = 0) -> _Rows:
    if isinstance(content, list):
        rows = [numbered_cells(row) if isinstance(row, list) else row for row in content]
        has_names = not any(isinstance(row, list) for row in content[:1])
        return _Rows(rows, config, MatchLevel.LIKELY if has_names else MatchLevel.INFERRED)
    if not isinstance(content, dict) or depth > _MAX_DEPTH:
        return _Rows([], config)
    if any(map(is_image_name, itertools.islice(content, 10))):
        return _Rows(_by_image(content, "file_name"), config)
    if rows := coco_rows(content) or _transposed(content):
        return _Rows(rows, _below("annotations", config), MatchLevel.INFERRED)
    parts = {key: part for key, part in content.items() if isinstance(part, list | dict) and part}
    if len(content) <= _MAX_KEYS:
        if len({split_from_folder(key) for key in parts} - {None}) > 1:
            return _by_split(file, parts, config, depth)
        if named := [key for key in parts if _below(key, config) != config]:
            found = _find_rows(file, parts[named[0]], _below(named[0], config), depth + 1)
            if _has_captions(file, found):
                return found
    if _is_keyed(content, parts, depth):
        return _by_id(content, config)
    return _only_part(file, parts, config, depth)


def _transposed(content: dict[str, Any]) -> list[Row]:
    """The rows of a table that pandas wrote by columns, or as `columns` and `data`."""
    names, data = content.get("columns"), content.get("data")
    if isinstance(names, list) and isinstance(data, list):
        return [dict(zip(map(str, names), r, strict=False)) for r in data if isinstance(r, list)]
    kinds = {(type(v), len(v)) if isinstance(v, list | dict) else None for v in content.values()}
    if len(content) < 2 or len(kinds) > 1 or None in kinds:
        return []
    column = next(iter(content.values()))
    keys = list(column) if isinstance(column, dict) else range(len(column))
    try:
        images = (content[name][keys[0]] for name in content if columns.is_image_heading(name))
        if not any(isinstance(image, str | int) for image in images):
            return []
        return [{name: column[key] for name, column in content.items()} for key in keys]
    except LookupError:
        return []


def _by_split(file: Location, parts: dict[str, Any], config: DataConfig, depth: int) -> _Rows:
    rows, warnings = [], []
    for key, part in parts.items():
        found = _find_rows(file, part, config, depth + 1)
        if split := split_from_folder(key):
            rows += [{"split": split} | r if isinstance(r, dict) else r for r in found.rows]
        elif not _NO_ROWS.fullmatch(key) and _has_captions(file, found):
            warnings.append(f"{file.name}: '{key}' is not train, val or test, and is not read.")
    return _Rows(rows, config, MatchLevel.INFERRED, warnings)


def _only_part(file: Location, parts: dict[str, Any], config: DataConfig, depth: int) -> _Rows:
    """The one part that holds captions, as in {"info": …, "data": […]}."""
    keys = [key for key in itertools.islice(parts, _MAX_KEYS) if not _NO_ROWS.fullmatch(key)]
    found = {key: _find_rows(file, parts[key], config, depth + 1) for key in keys}
    usable = [key for key in keys if _has_captions(file, found[key])]
    usable = [key for key in usable if found[key].match < MatchLevel.INFERRED] or usable
    if len(usable) > 1:
        raise UnclearColumns(
            f"{file}: '{usable[0]}' and '{usable[1]}' could both hold the captions. "
            f"Choose with --caption-column, as in --caption-column {usable[0]}."
        )
    # Without a usable part, the largest gives the message about its columns.
    key = usable[0] if usable else max(keys, key=lambda key: len(found[key].rows), default=None)
    if key is None:
        return _Rows([], config)
    is_plain = [part for part in parts.values() if isinstance(part, list)] == [parts[key]]
    return found[key] if is_plain else replace(found[key], match=MatchLevel.INFERRED)


def _is_keyed(content: dict[str, Any], parts: dict[str, Any], depth: int) -> bool:
    """Whether the keys name images: the values are alike, and hold no keys of that kind."""
    keys = list(itertools.islice(content, columns.SAMPLE_ROWS))
    values = [content[key] for key in keys]
    are_ids = mostly(keys, lambda key: re.search(r"\d", key) and not split_from_folder(key))
    if not parts or mostly(values, lambda value: isinstance(columns.first_item(value), str)):
        has_rows = any(isinstance(columns.first_item(value), dict) for value in values)
        return not has_rows and (are_ids or (mostly(values, columns.is_prose) and not depth))
    records = [one for one in map(columns.first_item, values) if isinstance(one, dict) and one]
    if 2 * len(records) <= len(values) or (not are_ids and any(map(_NO_ROWS.fullmatch, keys))):
        return False
    if any(map(is_image_name, records[0])):
        return False
    if isinstance(values[0], list) and _is_table(values[0], is_alone=len(content) == 1):
        return False
    is_alike = mostly(records, lambda record: record.keys() & records[0].keys())
    return is_alike and (len(records) > 1 or (are_ids and len(content) == 1))


def _is_table(rows: list[Any], is_alone: bool) -> bool:
    """Whether these rows are of several images, rather than the captions of one."""
    top, paths = columns.sample_cells([row for row in rows[:20] if isinstance(row, dict)])
    names = [
        values
        for name, values in (top | paths).items()
        if mostly(values, columns.names_image)
        # Under an image's id, `id` numbers its captions.
        or (columns.is_image_heading(name) and (is_alone or name != "id"))
    ]
    return any(is_alone or len(set(map(str, values))) > 1 for values in names)


def _by_id(content: dict[str, Any], config: DataConfig) -> _Rows:
    """The key is the image's name, unless the rows name their images."""
    sample = dict(itertools.islice(content.items(), columns.SAMPLE_ROWS))
    has_names = config.image_column or _names_images(_by_image(sample, "key"))
    return _Rows(
        _by_image(content, "key" if has_names else "file_name"), config, MatchLevel.INFERRED
    )


def _by_image(content: dict[str, Any], column: str) -> list[Row]:
    rows = []
    for name, value in content.pairs if isinstance(content, RepeatingObject) else content.items():
        records = nested.is_nested(value) and not isinstance(
            columns.unwrap(columns.first_item(value)), str
        )
        items = value if records and isinstance(value, list) else [value]
        rows += [{column: name} | (v if isinstance(v, dict) else {"captions": v}) for v in items]
    return rows


def _names_images(rows: Iterable[Any]) -> bool:
    top, paths = columns.sample_cells([row for row in rows if isinstance(row, dict)])
    cells = (top | paths).values()
    return any(mostly(v, columns.names_image) and "://" not in str(v[0]) for v in cells)


def _has_captions(file: Location, found: _Rows) -> bool:
    try:
        columns.choose_columns(CaptionTable(file, ""), found.sample(), found.config)
    except NotCaptions:
        return False
    return True


def _below(key: str, config: DataConfig) -> DataConfig:
    """The column flags without a first step `key`, which leads to the rows."""

    def rest(path: str | None) -> str | None:
        steps = nested.steps_of(path or "")
        if steps[:1] != [key.lower()]:
            return path
        return ".".join(steps[1:]) or None

    captions = list(filter(None, map(rest, config.caption_column or ())))
    flags = {"image_column": rest(config.image_column), "split_column": rest(config.split_column)}
    return config.model_copy(update=flags | {"caption_column": captions or None})


def numbered_cells(row: list[Any]) -> Row:
    return {str(number): cell for number, cell in enumerate(row, 1)}
