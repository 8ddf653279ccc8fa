"""A Ray Dataset's rows as samples, whichever of Ray's readers or steps made them."""

import hashlib
import io
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.cleaning import Cleaner
from raycap.data.listing import read_at_most
from raycap.data.samples import BadSample, Entry, caption_list, split_in, tag_list
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.errors import RaycapError
from raycap.storage import Location


def image_of(cell: Any) -> Any:
    """Hugging Face datasets keep an image as {bytes, path}."""
    return (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell


@dataclass(frozen=True)
class Columns:
    """The names of the Dataset's columns that hold each part of a sample."""

    key: str | None
    image: str
    captions: list[str]
    split: str | None
    group: str | None
    cleaner: Cleaner
    seeks_split: bool  # In a column such as `subset`, if there is none called `split`.

    @classmethod
    def among(cls, present: Collection[str], config: DataConfig) -> Self:
        def first(*names: str) -> str | None:
            return next((x for name in names for x in present if x.lower() == name), None)

        named = [config.image_column, *(config.caption_column or ()), config.split_column]
        image = config.image_column or first("image", "bytes")
        captions = config.caption_column or [*filter(None, [first("captions", "caption", "text")])]
        missing = [name for name in (*named, config.group) if name and name not in present]
        if not image:
            missing.append("image")
        if not captions and "paragraphs" not in present:
            missing.append("captions")
        if missing or not image:
            raise RaycapError(
                f"The Dataset has no column '{missing[0]}', only {', '.join(present)}. Rename one, "
                "or name it in data.image_column or data.caption_column."
            )
        split = config.split_column or first("split")
        cleaner = Cleaner(config.clean, config.clean and config.skip_flagged)
        key = first("key", "file_name", "path")
        seeks_split = config.clean and config.split_column is None
        return cls(key, image, list(captions), split, config.group, cleaner, seeks_split)

    def name_of(self, row: dict[str, Any]) -> str | None:
        key = _plain(row[self.key]) if self.key else None
        if key not in (None, ""):
            return str(key)
        return row[self.image] if isinstance(row[self.image], str) else None

    def sample(self, row: dict[str, Any]) -> tuple[Entry, bytes] | None:
        """None if the row is left out. An image without a key is named by its content."""
        cells = {column: _plain(cell) for column, cell in row.items() if column != self.image}
        if self.cleaner.is_flagged(cells):
            return None
        image = _image_file(image_of(row[self.image]))
        split = split_in(cells, self.split, self.seeks_split)
        # Copies of an image in two splits or groups stay two images, as in a caption file.
        place = f"{split} {self.group and cells[self.group]}".encode()
        name = self.name_of(row) or hashlib.sha256(place + image).hexdigest()[:16]
        image_id = cells.get("image_id")
        entry = Entry(
            image_id=image_id if isinstance(image_id, int | str) else name,
            file_name=name,
            captions=[text for column in self.captions for text in _texts(cells[column])],
            split=split,
            paragraphs=_texts(cells.get("paragraphs")),
            tags=tag_list(cells.get("tags")),
        )
        if self.group and cells[self.group] is not None:
            entry.fields[self.group] = str(cells[self.group])
        had_text, wordless = entry.text_count, self.cleaner.clean(entry)
        if not entry.text_count and (wordless or not had_text):
            raise BadSample("has no caption with words")
        return (entry, image) if entry.text_count else None


def _plain(cell: Any) -> Any:
    """Without numpy's and pandas' types. One null turns a block's whole numbers into floats."""
    cell = cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return None if pd.isna(cell) is True else cell


def _texts(cell: Any) -> list[str]:
    listed = cell if isinstance(cell, list) else [cell]
    return caption_list([text for text in listed if text is not None])


def _image_file(image: Any) -> bytes:
    if isinstance(image, str):
        image = _read(Location.of(image))
    elif isinstance(image, np.ndarray | Image.Image):
        image = _as_png(image)
    if not isinstance(image, bytes):
        raise BadSample("has no image, as a file's bytes, a path or an array")
    if len(image) > MAX_MEMBER_BYTES:
        raise BadSample(f"its image is over {MAX_MEMBER_BYTES >> 20} MiB")
    images.check(image)
    return image


def _read(file: Location) -> bytes:
    if not file.is_file():
        raise BadSample(f"{file}: no such file")
    if (content := read_at_most(file, MAX_MEMBER_BYTES)) is None:
        raise BadSample(f"{file}: is over {MAX_MEMBER_BYTES >> 20} MiB")
    return content


def _as_png(image: np.ndarray | Image.Image) -> bytes:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise BadSample(f"its array is {image.dtype} {image.shape}, not uint8 [H, W, 3]")
        image = Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
