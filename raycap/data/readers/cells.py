"""What a row's cells mean: its image's name, and its texts."""

import base64
import binascii
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raycap.data import chats, nested
from raycap.data.image_names import is_image_name, without_number
from raycap.data.readers.parquet import EmbeddedImage
from raycap.data.readers.rows import Row
from raycap.data.readers.values import column_key
from raycap.data.samples import BadSample, ImageFile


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


class Cells:
    """Takes the cells out of one row after another, by their columns' names or paths."""

    def __init__(self) -> None:
        self.rest: Row = {}  # What has not been taken.
        self._row: Row = {}
        self._names: tuple[str, ...] = ()
        self._keys: dict[str, str] = {}

    def start(self, row: Row) -> None:
        self._row, self.rest = row, dict(row)
        if (names := tuple(row)) != self._names:
            self._names = names
            self._keys = {column_key(name): name for name in names} | {n: n for n in names}

    def has(self, name: str) -> bool:
        return name in self._keys

    def first(self, name: str) -> Any:
        """The first value of a column or path, or None."""
        return next(iter(self.take((name,))), None)

    def take(self, names: tuple[str, ...], skip: Callable[[Any], bool] | None = None) -> list[Any]:
        """The values of the first of these columns that the row has. `skip` is for texts."""
        for name in names:
            if (key := self._keys.get(name) or self._keys.get(name.lower())) is not None:
                if (cell := self._row[key]) is not None:
                    self.rest.pop(key, None)
                    return [cell]
            elif "." in name or "[" in name:
                steps = nested.steps_of(name)
                if skip and steps:
                    self.rest.pop(self._keys.get(steps[0], ""), None)
                if found := nested.select(self._row, steps, skip):
                    return found
        return []

    def missing(self, names: tuple[str, ...]) -> BadSample:
        name = next((name for name in names if name in self._keys), names[0])
        return BadSample(f"its '{name}' is missing or empty")

    def image(self, names: tuple[str, ...]) -> tuple[str | int, ImageFile | None]:
        """The image's name or id, and the image if the row holds it."""
        if not (cells := self.take(names)):
            raise self.missing(names)
        if len(cells) > 1 or not isinstance(name := cells[0], str) or name.startswith("[{"):
            name = _only_image(cells)
        if isinstance(name, EmbeddedImage):
            return name.key, name
        if isinstance(name, int):
            return name, None
        if name.startswith("data:image/"):
            image = _inline(name)
            return image.name, image
        # As in a Flickr token file that was given headings.
        is_numbered = "#" in name and is_image_name(without_number(name))
        return without_number(name) if is_numbered else name, None


def _only_image(cells: list[Any]) -> Any:
    groups = (chats.images_in(c) if chats.is_chat(c) else c for c in map(nested.parsed, cells))
    names = [name for one in groups for name in (one if isinstance(one, list) else [one])]
    if len(names) != 1:
        raise BadSample(f"has {len(names)} images, and a caption describes one")
    name = names[0].get("path") if isinstance(names[0], dict) else names[0]
    if isinstance(name, float) and name.is_integer():  # As pandas writes ids beside an empty cell.
        return int(name)
    if type(name) not in (str, int, EmbeddedImage):
        raise BadSample("its image is not a file name")
    return name


def _inline(url: str) -> InlineImage:
    try:
        content = base64.b64decode(url.partition(",")[2])
    except (binascii.Error, ValueError) as error:
        raise BadSample("its image is not valid base64") from error
    return InlineImage(hashlib.sha256(content).hexdigest()[:16], content)
