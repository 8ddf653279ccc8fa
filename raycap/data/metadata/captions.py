"""A photo's caption, told apart from what cameras and programs leave in the same fields."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from raycap.text.boilerplate import boilerplate_reasons, canonical

# Not web addresses or copyright notices, which people also put in real captions.
_NOBODY_WROTE = {"a file name", "a camera's or program's default", "a placeholder"}
_CAMERA_TEXT = re.compile(
    r"([A-Z]{2,} )+DIGITAL CAMERA|DCF \d\.\d|DCIM\b.*|<.* / Samsung .*>"
    r"|(oz)?(cof|dav|edf|hdr|mde|nor|ptr|sdr)"  # The shooting modes of Huawei's phones.
)
# ImageJ, OME and tifffile describe a TIFF's layout in its ImageDescription.
_PROGRAM_DATA = re.compile(r'\s*(ImageJ=|<\?xml|<OME|\{\s*")')


class PhotoCaption(NamedTuple):
    text: str  # Empty if there is none.
    keywords: list[str]
    guess: str | None = None  # The code page, if it was guessed.


def is_program_data(text: str) -> bool:
    return bool(_PROGRAM_DATA.match(text))


def first_caption(texts: Iterable[str], camera: Iterable[str] = ()) -> str:
    """`camera` has the names of its maker and model, which some write for a description."""
    names = {"", *map(canonical, camera)}
    for text in texts:
        text = text.partition("\0")[0].strip()
        plain = canonical(text).removesuffix(" image")
        is_default = plain in names or _CAMERA_TEXT.fullmatch(text) or is_program_data(text)
        if not is_default and _NOBODY_WROTE.isdisjoint(boilerplate_reasons(text, "")):
            return text
    return ""
