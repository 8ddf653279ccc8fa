"""A row of any table, with its columns found by their names."""

import re
from collections.abc import Iterable
from typing import Any

from raycap.data.samples import (
    BadSample,
    Entry,
    caption_list,
    split_field,
    split_named,
    tag_list,
)

_IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
_CAPTION_COLUMNS = ("captions", "caption", "sentences", "sentence", "text")
_PARAGRAPH_COLUMNS = ("paragraphs", "paragraph")
# SketchyScene numbers its scenes anew in each split's folder.
_SKETCHY_SCENE = re.compile(r"(?:(?:.*/)?(\w+)/DRAWING_GT/)?L0_sample\d+\.png")


def has_columns(names: Iterable[str]) -> bool:
    """Whether there is one for the image, and one for its text."""
    known = {name.strip().lower() for name in names}
    return bool(known & {*_IMAGE_COLUMNS} and known & {*_CAPTION_COLUMNS, *_PARAGRAPH_COLUMNS})


def entry_of(row: dict[str, Any]) -> Entry:
    """The columns that raycap does not know become the entry's fields."""
    name = _take(row, _IMAGE_COLUMNS)
    if name is None:
        raise BadSample(f"has none of the fields {', '.join(_IMAGE_COLUMNS)}")
    if not isinstance(name, str):
        raise BadSample("its image is not a file name")
    texts = _take(row, _CAPTION_COLUMNS), _take(row, _PARAGRAPH_COLUMNS)
    if texts == (None, None):
        columns = ", ".join(_CAPTION_COLUMNS + _PARAGRAPH_COLUMNS)
        raise BadSample(f"has none of the fields {columns}")
    captions, paragraphs = ([] if text is None else caption_list(text) for text in texts)
    name, split = _in_sketchy_scene(name, split_field(_take(row, ("split",))))
    image_id, tags = _take(row, ("image_id",)), tag_list(_take(row, ("tags",)))
    image_id = image_id if isinstance(image_id, int | str) else name
    return Entry(image_id, name, captions, split, row, paragraphs, tags)


def _in_sketchy_scene(name: str, split: str | None) -> tuple[str, str | None]:
    """The folder gives the split, or the split the folder."""
    found = _SKETCHY_SCENE.fullmatch(name.strip().replace("\\", "/"))
    if found and found[1]:
        return name, split or split_named(found[1])
    return (f"{split}/DRAWING_GT/{found[0]}" if found and split else name), split


def _take(row: dict[str, Any], columns: tuple[str, ...]) -> Any:
    keys = {key.strip().lower(): key for key in row}
    for column in columns:
        if column in keys and row[keys[column]] is not None:
            return row.pop(keys[column])
    return None
