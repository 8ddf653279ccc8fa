"""A photo's caption, told apart from what cameras and programs leave in the same fields."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from raycap.text.boilerplate import boilerplate_reasons, canonical

# By the rule that a text matches: the most words that it may have. What is taken for nobody's
# gets overwritten, so a real caption that ends in a file name, or holds a web address, must pass.
_NOBODY_WROTE = {"a file name": 1, "a camera's or program's default": 6, "a placeholder": 4}
_MAY_BE_MEANT = re.compile(r"(sample|test|figure|fig|slide)?\W*\d+")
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
        if not is_default and not _is_boilerplate(text):
            return text
    return ""


def _is_boilerplate(text: str) -> bool:
    limits = (_NOBODY_WROTE.get(reason, 0) for reason in boilerplate_reasons(text, ""))
    is_short = len(text.split()) <= max(limits, default=0)
    return is_short and not _MAY_BE_MEANT.fullmatch(canonical(text))
