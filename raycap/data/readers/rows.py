"""Turn the rows of a table, whose columns are chosen, into its records."""

import base64
import binascii
import hashlib
import re
from dataclasses import dataclass
from typing import Any

from raycap.config import DataConfig
from raycap.data import chats, nested
from raycap.data.image_names import is_image_name, without_number
from raycap.data.readers.columns import PARAGRAPH_COLUMNS, Columns, Row, column_key, unwrap
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import (
    BadSample,
    Entry,
    ImageFile,
    caption_list,
    parse_split,
    split_field,
    tag_list,
)

# SketchyScene restarts its numbering in each split's folder.
_SKETCHY_SCENE = re.compile(r"(?:(?:.*/)?(\w+)/DRAWING_GT/)?L0_sample\d+\.png")
_FOLLOW_UPS = "answers to further questions in a chat"


@dataclass(frozen=True)
class InlineImage:
    """An image that a row holds as a data: URL."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.content

    def stamp(self) -> tuple[int, str]:
        return len(self.content), self.name


class RowReader:
    def __init__(self, table: CaptionTable, columns: Columns, config: DataConfig) -> None:
        self.table, self.columns, self.skip_flagged = table, columns, config.skip_flagged
        captions = columns.captions
        self._groups = [(name,) for name in captions] if columns.all_captions else [captions]
        named = (*columns.image, *captions, columns.split)
        self._steps = {name: steps for name in named if len(steps := nested.steps_of(name)) > 1}
        self._names: tuple[str, ...] = ()
        self._keys: dict[str, str] = {}

    def add(self, row: Row, where: str, image: ImageFile | None = None) -> Entry | None:
        """Add a row, unless it is flagged. Columns that raycap does not know become `fields`."""
        if self._is_flagged(row):
            return None
        if (names := tuple(row)) != self._names:
            self._names, self._keys = names, {column_key(name): name for name in names}
        fields = dict(row)
        left_out = self.table.cleaner.counts.total()
        if not (cell := self._take(row, fields, self.columns.image)):
            raise BadSample(_missing_cause(self.columns.image))
        name = _file_name(cell)
        cells = [one for names in self._groups for one in self._take(row, fields, names, True)]
        paragraphs = self._take(row, fields, PARAGRAPH_COLUMNS)
        captions = [text for one in cells for text in self._texts(nested.parsed(one))]
        if not (captions or paragraphs) and self.table.cleaner.counts.total() > left_out:
            return None
        if not (cells or paragraphs):
            others = () if self.columns.all_captions else PARAGRAPH_COLUMNS
            raise BadSample(_missing_cause(self.columns.captions + others))
        if name.startswith("data:image/"):
            image = _inline(name)
            name = str(image)
        split, image_id, tags = (
            next(iter(self._take(row, fields, (one,))), None)
            for one in (self.columns.split, "image_id", "tags")
        )
        name, split = _resolve_sketchy_scene(name, split_field(split))
        if not isinstance(image_id, int | str):
            image_id = cell[0] if isinstance(cell[0], int) else name
        texts = caption_list(paragraphs[0]) if paragraphs else []
        entry = Entry(
            image_id, name, captions, split, fields, texts, tag_list(tags) if tags else []
        )
        self.table.add(entry, where, image)
        return entry

    def _take(
        self, row: Row, fields: Row, names: tuple[str, ...], texts: bool = False
    ) -> list[Any]:
        """The values of the first of these columns that the row has, which then is no field."""
        for name in names:
            if name in self._keys:
                if (cell := row[self._keys[name]]) is not None:
                    fields.pop(self._keys[name], None)
                    return [cell]
            elif steps := self._steps.get(name):
                if texts:
                    fields.pop(self._keys.get(steps[0], ""), None)
                if found := nested.select(row, steps, self._is_flagged if texts else None):
                    return found
        return []

    def _texts(self, cell: Any) -> list[str]:
        if isinstance(cell, str):
            return caption_list(cell)
        if chats.is_chat(cell):
            cell, others = chats.answers(cell)
            if not cell:
                raise BadSample("its chat has no answer")
            self.table.cleaner.counts[_FOLLOW_UPS] += others
        items = cell if isinstance(cell, list) else [cell]
        kept = [item for item in items if not self._is_flagged(item)]
        texts = [chats.text_of(item) if chats.role_of(item) else unwrap(item) for item in kept]
        return caption_list(texts if isinstance(cell, list) or not texts else texts[0])

    def _is_flagged(self, record: Any) -> bool:
        return self.table.cleaner.is_flagged(record)


def _missing_cause(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"its '{names[0]}' is missing or empty"
    return f"has none of the fields {', '.join(names)}"


def _file_name(cells: list[Any]) -> str:
    names = cells
    if len(cells) > 1 or not isinstance(cells[0], str) or cells[0].startswith("[{"):
        groups = (chats.images_in(c) if chats.is_chat(c) else c for c in map(nested.parsed, cells))
        names = [name for one in groups for name in (one if isinstance(one, list) else [one])]
    if len(names) != 1:
        raise BadSample(f"has {len(names)} images, and a caption describes one")
    name = names[0].get("path") if isinstance(names[0], dict) else names[0]
    if isinstance(name, float) and name.is_integer():  # As pandas writes ids beside an empty cell.
        name = int(name)
    if type(name) not in (str, int):
        raise BadSample("its image is not a file name")
    text = str(name)
    # As in a Flickr token file that was given headings.
    if "#" in text and is_image_name(without_number(text)):
        return without_number(text)
    return text


def _inline(url: str) -> InlineImage:
    try:
        content = base64.b64decode(url.partition(",")[2])
    except (binascii.Error, ValueError) as error:
        raise BadSample("its image is not valid base64") from error
    return InlineImage(hashlib.sha256(content).hexdigest()[:16], content)


def _resolve_sketchy_scene(name: str, split: str | None) -> tuple[str, str | None]:
    """For SketchyScene's names, infer the split from the folder, or the folder from the split."""
    found = "L0_" in name and _SKETCHY_SCENE.fullmatch(name.strip().replace("\\", "/"))
    if found and found[1]:
        return name, split or parse_split(found[1])
    if found and split:
        return f"{split}/DRAWING_GT/{found[0]}", split
    return name, split
