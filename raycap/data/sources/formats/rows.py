"""A row of any table as an entry."""

import re
from typing import Any

from raycap.data.samples import (
    BadSample,
    Entry,
    caption_list,
    split_field,
    split_named,
    tag_list,
)
from raycap.data.sources.formats.columns import (
    PARAGRAPH_COLUMNS,
    Columns,
    Row,
    is_image_name,
    plain_name,
)

# SketchyScene numbers its scenes anew in each split's folder.
_SKETCHY_SCENE = re.compile(r"(?:(?:.*/)?(\w+)/DRAWING_GT/)?L0_sample\d+\.png")


def entry_of(row: Row, columns: Columns) -> Entry:
    """The columns that raycap does not know become the entry's fields."""
    keys = {plain_name(key): key for key in row}

    def take(*names: str) -> Any:
        found = (keys[name] for name in names if row.get(keys.get(name, "\0")) is not None)
        return next(map(row.pop, found), None)

    image = take(*columns.image)
    if image is None:
        raise BadSample(_lacks(columns.image))
    name = _file_name(image)
    groups = [(one,) for one in columns.captions] if columns.all_captions else [columns.captions]
    cells = [cell for names in groups if (cell := take(*names)) is not None]
    paragraph = take(*PARAGRAPH_COLUMNS)
    if not cells and paragraph is None:
        others = () if columns.all_captions else PARAGRAPH_COLUMNS
        raise BadSample(_lacks(columns.captions + others))
    captions = [text for cell in cells for text in _texts(cell)]
    paragraphs = [] if paragraph is None else caption_list(paragraph)
    name, split = _in_sketchy_scene(name, split_field(take(columns.split)))
    image_id, tags = take("image_id"), tag_list(take("tags"))
    if not isinstance(image_id, int | str):
        image_id = image if isinstance(image, int) else name
    return Entry(image_id, name, captions, split, row, paragraphs, tags)


def _lacks(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"its '{names[0]}' is missing or empty"
    return f"has none of the fields {', '.join(names)}"


def _file_name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    if type(name) not in (str, int):
        raise BadSample("its image is not a file name")
    # As in a Flickr token file that was given headings.
    stem, _, number = str(name).rpartition("#")
    return stem if number.strip().isdecimal() and is_image_name(stem) else str(name)


def _texts(cell: Any) -> list[str]:
    """Karpathy's sentences, and tables made from them, wrap each text in an object."""

    def unwrapped(one: Any) -> Any:
        fields = (one.get(name) for name in ("raw", "caption", "text") if isinstance(one, dict))
        return next(filter(None, fields), one)

    return caption_list(list(map(unwrapped, cell)) if isinstance(cell, list) else unwrapped(cell))


def _in_sketchy_scene(name: str, split: str | None) -> tuple[str, str | None]:
    """The folder gives the split, or the split the folder."""
    found = _SKETCHY_SCENE.fullmatch(name.strip().replace("\\", "/"))
    if found and found[1]:
        return name, split or split_named(found[1])
    return (f"{split}/DRAWING_GT/{found[0]}" if found and split else name), split
