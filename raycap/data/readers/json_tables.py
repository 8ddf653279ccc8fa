"""JSON tables: JSON Lines, or one document with rows somewhere in it.

A document's rows may be in a list, under a key, under splits, or under each image.
"""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from raycap.data import nested
from raycap.data.image_names import is_image_name
from raycap.data.readers import columns
from raycap.data.readers.rows import (
    SAMPLE_ROWS,
    PlacedRows,
    Row,
    Rows,
    TableOptions,
    first_lines,
    numbered_cells,
    numbered_lines,
)
from raycap.data.readers.table import MatchLevel, NotCaptions, UnclearColumns
from raycap.data.readers.values import (
    first_item,
    is_prose,
    mostly,
    names_image,
    sample_cells,
    unwrap,
)
from raycap.data.samples import BadSample, id_field, split_from_folder, stated_split
from raycap.errors import RaycapError
from raycap.storage import Location

JSON_LINES, JSON_TABLE = "JSON Lines", "JSON table"

_MAX_LONE_LINE = 1 << 24  # A longer line is a whole document, and is not parsed twice.
_MAX_DEPTH = 4
_MAX_KEYS = 50  # An object with more keys holds rows, not a few parts of a document.
_NO_ROWS = re.compile(r"info|licen[cs]es|categories|rejected|discarded|deleted", re.IGNORECASE)
_SPACE = re.compile(r"\s*")


def is_json(file: Location, text: str) -> bool:
    # A table's title may begin with a bracket too.
    starts_as_json = re.match(r'\s*(\{|\[\s*([\[{"\]\d]|$))', text)
    return bool(starts_as_json) or file.name.lower().endswith(".json")


def is_json_lines(text: str, options: TableOptions) -> bool:
    """Whether the first lines are whole objects: several, or one with an image and a caption."""
    lines = first_lines(text, 10)
    if lines[0].strip() in ("[", "{") or (len(lines) == 1 and len(text) > _MAX_LONE_LINE):
        return False
    rows = [row for row in map(_parse_line, lines) if isinstance(row, dict)]
    if len(lines) == len(rows) == 1:
        return _is_one_row(rows[0], options)
    is_usual = any(columns.match_header(row, options) is MatchLevel.EXACT for row in rows)
    return is_usual or len(rows) > max(len(lines) / 2, 1)


def read_json_lines(file: Location, text: str, options: TableOptions) -> Rows:
    def read(_: object) -> PlacedRows:
        for number, line in numbered_lines(text):
            row = _parse_line(line)
            yield f"{file}:{number}", _as_row(row) if isinstance(row, dict) else row

    return Rows(file, JSON_LINES, options, read)


def _parse_line(line: str) -> Row | BadSample:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        return BadSample(f"not valid JSON: {error}")
    return row if isinstance(row, dict) else BadSample("not a JSON object")


def _is_one_row(content: Row, options: TableOptions) -> bool:
    values = content.values()
    is_flat = not all(isinstance(value, list | dict) for value in values)
    has_rows = options.caption_columns and any(map(nested.is_nested, values))
    is_usual = columns.match_header(content, options) is MatchLevel.EXACT
    return (is_usual and is_flat and not has_rows) or any(map(is_image_name, values))


def _as_row(item: Any) -> Any:
    """Besides an object, a row may be a list of cells, or {"1.jpg": "A dog."}."""
    if isinstance(item, list):
        return numbered_cells(item)
    if isinstance(item, dict) and len(item) == 1 and _is_image_key(*item):
        return next(iter(_by_image(item, "file_name")), item)
    return item


def _is_image_key(key: str) -> bool:
    return is_image_name(key) or bool(re.search(r"\d", key) and not split_from_folder(key))


class _RepeatingObject(dict[str, Any]):
    """A JSON object with a repeated key, whose earlier values a dict would lose."""

    pairs: list[tuple[str, Any]]


def _keep_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    repeating = _RepeatingObject(plain)
    repeating.pairs = pairs
    return repeating


class _Found(NamedTuple):
    rows: list[Any]
    options: TableOptions  # With its columns relative to the rows.
    match: MatchLevel = MatchLevel.LIKELY


@dataclass(frozen=True)
class Document:
    file: Location
    content: Any
    options: TableOptions

    @classmethod
    def parse(cls, file: Location, text: str, options: TableOptions) -> Self:
        """Several values in a row, as of indented JSON Lines, become a list."""
        decoder = json.JSONDecoder(object_pairs_hook=_keep_repeats)
        values, end = [], 0
        try:
            while (space := _SPACE.match(text, end)) and space.end() < len(text):
                value, end = decoder.raw_decode(text, space.end())
                values.append(value)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply." if isinstance(error, RecursionError) else error
            raise RaycapError(f"{file}: not valid JSON: {cause}") from error
        return cls(file, values[0] if len(values) == 1 else values, options)

    def rows(self) -> Rows:
        content, options = self.content, self.options
        is_result = options.is_results and isinstance(content, dict)
        if is_result and _is_one_row(content, options):
            content = [content]
        if not (rows := self._as_rows(self._find(content, options, 0))).sample():
            raise NotCaptions(
                f"{self.file}: holds no list of rows, and no captions of a known format."
            )
        return rows

    def _as_rows(self, found: _Found) -> Rows:
        def read(_: object) -> PlacedRows:
            for index, row in enumerate(found.rows):
                usable = row if isinstance(row, dict) else BadSample("not a JSON object")
                yield f"{self.file}: entry {index}", usable

        return Rows(self.file, JSON_TABLE, found.options, read, match=found.match)

    def _has_captions(self, found: _Found) -> bool:
        """Whether these rows hold captions, if only in columns that need a flag."""
        try:
            columns.choose_columns(self._as_rows(found))
        except NotCaptions as error:
            return isinstance(error, columns.RivalColumns)
        return True

    def _find(self, content: Any, options: TableOptions, depth: int) -> _Found:
        if isinstance(content, list):
            has_names = not any(isinstance(row, list) for row in content[:1])
            match = MatchLevel.LIKELY if has_names else MatchLevel.INFERRED
            return _Found(list(map(_as_row, content)), options, match)
        if not isinstance(content, dict) or depth > _MAX_DEPTH:
            return _Found([], options)
        if any(map(is_image_name, itertools.islice(content, 10))):
            return _Found(_by_image(content, "file_name"), options)
        if rows := _joined_with_images(content):
            options = options.below(["annotations"])
            if options.is_results:  # It may number its images in its own way.
                options = replace(options, image_column=options.image_column or "file_name")
            return _Found(rows, options, MatchLevel.INFERRED)
        if rows := _transposed(content):
            return _Found(rows, options, MatchLevel.INFERRED)
        parts = {key: x for key, x in content.items() if isinstance(x, list | dict) and x}
        if len(content) <= _MAX_KEYS and (found := self._chosen_parts(parts, options, depth)):
            return found
        if _is_keyed(content, parts, depth):
            return _Found(
                _by_image(content, _key_column(content, options)), options, MatchLevel.INFERRED
            )
        return self._only_part(parts, options, depth)

    def _chosen_parts(self, parts: Row, options: TableOptions, depth: int) -> _Found | None:
        """The parts that the flags name, or else those of the splits."""
        splits = {key: split_from_folder(key) or stated_split(key) for key in parts}
        has_splits = len(set(map(split_from_folder, parts)) - {None}) > 1
        named = [key for key in parts if options.below([key]) != options]
        if not named and (options.is_results or not has_splits):
            return None
        below = options.below(named)
        chosen = named or [key for key in parts if splits[key]]
        is_all_wanted = options.is_strict and not named
        rows = []
        for key in parts:
            found = self._find(parts[key], below, depth + 1)
            if key in chosen:
                stated = {"split": splits[key]} if has_splits and splits[key] else {}
                rows += [stated | row if isinstance(row, dict) else row for row in found.rows]
                last = found
            elif is_all_wanted and not _NO_ROWS.fullmatch(key) and self._has_captions(found):
                flags = " ".join(f"--caption-column {one}" for one in chosen)
                raise UnclearColumns(
                    f"{self.file}: '{key}' holds captions, and is not train, val or test. Rename "
                    f"it, or name the keys to read, as in {flags}."
                )
        whole = last._replace(rows=rows, match=last.match if named else MatchLevel.INFERRED)
        return whole if not named or self._has_captions(whole) else None

    def _only_part(self, parts: Row, options: TableOptions, depth: int) -> _Found:
        """The one part that holds captions, as in {"info": …, "data": […]}."""
        keys = [
            key
            for key in itertools.islice(parts, _MAX_KEYS)
            if not (_NO_ROWS.fullmatch(key) or (options.is_results and columns.is_reference(key)))
        ]
        if not (found := {key: self._find(parts[key], options, depth + 1) for key in keys}):
            return _Found([], options)
        usable = [key for key in keys if self._has_captions(found[key])]
        usable = [key for key in usable if found[key].match < MatchLevel.INFERRED] or usable
        if len(usable) > 1:
            flag = options.flag("caption-column")
            raise UnclearColumns(
                f"{self.file}: '{usable[0]}' and '{usable[1]}' could both hold the captions. "
                f"Choose with {flag}, as in {flag} {usable[0]}."
            )
        # Without a usable part, the largest gives the message about its columns.
        key = usable[0] if usable else max(keys, key=lambda key: len(found[key].rows))
        is_plain = [part for part in parts.values() if isinstance(part, list)] == [parts[key]]
        return found[key] if is_plain else found[key]._replace(match=MatchLevel.INFERRED)


def coco_images(content: Row) -> dict[str, list[Row]]:
    """The entries of `images` by their id, each with an `id` and a `file_name`."""
    images: dict[str, list[Row]] = {}
    listed = content.get("images")
    for image in listed if isinstance(listed, list) else []:
        with contextlib.suppress(BadSample):  # Reported later, through its annotations.
            if isinstance(image, dict) and (name := coco_file_name(image)):
                image_id = id_field(image, "id" if "id" in image else "image_id")
                whole = image | {"id": image_id, "file_name": name}
                images.setdefault(str(image_id), []).append(whole)
    return images


def coco_file_name(fields: Row) -> Any:
    """Home-made COCO files use other keys than `file_name`."""
    usual = filter(None, map(fields.get, (*columns.IMAGE_COLUMNS, "file")))
    # Beside a URL, the id is the better guide to the file's name.
    others = (value for value in fields.values() if is_image_name(value) and "://" not in value)
    return next(usual, None) or next(others, None)


def _joined_with_images(content: Row) -> list[Any]:
    """Each annotation as a row, with the fields of the image that its `image_id` points at."""
    pointing = [
        key
        for key, rows in content.items()
        if key != "images" and isinstance(rows, list)
        if any(isinstance(row, dict) and "image_id" in row for row in rows[:10])
    ]
    pointing = ["annotations"] if "annotations" in pointing else pointing
    if len(pointing) != 1 or not (images := coco_images(content)):
        return []

    def row(annotation: Any) -> Any:
        with contextlib.suppress(BadSample):
            if len(group := images.get(str(id_field(annotation)), [])) == 1:
                return group[0] | annotation | {"id": group[0]["id"]}
        return annotation

    return list(map(row, content[pointing[0]]))


def _transposed(content: Row) -> list[Row]:
    """The rows of a table that pandas wrote by columns, or as `columns` and `data`."""
    names, data = content.get("columns"), content.get("data")
    if isinstance(names, list) and isinstance(data, list):
        return [dict(zip(map(str, names), r, strict=False)) for r in data if isinstance(r, list)]
    lists = {name: cells for name, cells in content.items() if isinstance(cells, list | dict)}
    if len(lists) < 2 or len({(type(cells), len(cells)) for cells in lists.values()}) > 1:
        return []
    column = next(iter(lists.values()))
    keys = list(column) if isinstance(column, dict) else range(len(column))
    try:
        images = (lists[name][keys[0]] for name in lists if columns.is_image_heading(name))
        if not any(isinstance(image, str | int) for image in images):
            return []
        return [{name: cells[key] for name, cells in lists.items()} for key in keys]
    except LookupError:
        return []


def _is_keyed(content: Row, parts: Row, depth: int) -> bool:
    """Whether the keys name images: the values are alike, and hold no keys of that kind."""
    keys = list(itertools.islice(content, SAMPLE_ROWS))
    values = [content[key] for key in keys]
    are_ids = mostly(keys, _is_image_key)
    if not parts or mostly(values, lambda value: isinstance(first_item(value), str)):
        has_rows = any(isinstance(first_item(value), dict) for value in values)
        return not has_rows and (are_ids or (mostly(values, is_prose) and not depth))
    records = [one for one in map(first_item, values) if isinstance(one, dict) and one]
    if 2 * len(records) <= len(values) or (not are_ids and any(map(_NO_ROWS.fullmatch, keys))):
        return False
    if any(map(is_image_name, records[0])) or (not are_ids and all(map(_is_image_key, records[0]))):
        return False
    if isinstance(values[0], list) and _is_table(values[0], is_alone=len(content) == 1):
        return False
    is_alike = mostly(records, lambda record: record.keys() & records[0].keys())
    return is_alike and (len(records) > 1 or (are_ids and len(content) == 1))


def _is_table(rows: list[Any], is_alone: bool) -> bool:
    """Whether these rows are of several images, rather than the captions of one."""
    top, paths = sample_cells([row for row in rows[:20] if isinstance(row, dict)])
    names = [
        values
        for name, values in (top | paths).items()
        if mostly(values, names_image)
        # Under an image's id, `id` numbers its captions.
        or (columns.is_image_heading(name) and (is_alone or name != "id"))
    ]
    return any(is_alone or len(set(map(str, values))) > 1 for values in names)


def _key_column(content: Row, options: TableOptions) -> str:
    """A key is its image's name, unless the rows name their images."""
    sample = dict(itertools.islice(content.items(), SAMPLE_ROWS))
    top, paths = sample_cells(_by_image(sample, ""))
    cells = (top | paths).values()
    has_files = any(mostly(v, names_image) and "://" not in str(v[0]) for v in cells)
    has_ids = any(columns.is_image_heading(name) for name in top if name != "name")
    is_index = has_ids and list(sample) == list(map(str, range(len(sample))))  # As pandas writes.
    return "key" if options.image_column or has_files or is_index else "file_name"


def _by_image(content: Row, column: str) -> list[Row]:
    rows = []
    for name, value in content.pairs if isinstance(content, _RepeatingObject) else content.items():
        is_text = isinstance(unwrap(first_item(value)), str)
        has_records = isinstance(value, list) and nested.is_nested(value) and not is_text
        items = value if has_records else [value]
        rows += [{column: name} | (v if isinstance(v, dict) else {"captions": v}) for v in items]
    return rows
