"""Bytes to text, for files that editors and spreadsheets saved."""

import codecs
import re
from typing import NamedTuple

from raycap.errors import RaycapError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}")
# Western text has an accent here and there. Other scripts have whole words of high bytes.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


class NotText(RaycapError):
    """Bytes are in no encoding that was recognised or named."""


class Text(NamedTuple):
    text: str  # With Unix line ends.
    guessed: bool = False  # Whether it was taken for Windows-1252.


def decode(content: bytes, name: object, encoding: str | None = None) -> Text:
    """A byte-order mark overrules `encoding`. Stray bytes in UTF-8 become lone surrogates."""
    stated = next((codec for mark, codec in _MARKS if content.startswith(mark)), encoding)
    codec, guessed = stated or _unmarked(content), False
    try:
        text = content.decode(codec)
    except UnicodeDecodeError as error:
        if codec.startswith("utf-8") and _is_mostly_utf8(content):
            text = content.decode(codec, "surrogateescape")
        elif not stated and codec == "utf-8" and _may_be_western(content):
            text, guessed = content.decode("cp1252"), True
        else:
            line = content.count(b"\n", 0, error.start) + 1
            raise NotText(
                f"{name}:{line}: not {codec.removesuffix('-sig').upper()} text. "
                "Save the file as UTF-8, or name its encoding with data.encoding."
            ) from error
    return Text(text.replace("\r\n", "\n").replace("\r", "\n"), guessed)


def _unmarked(content: bytes) -> str:
    head = content[:256]
    for codec, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return codec
    return "utf-8"


def _is_mostly_utf8(content: bytes) -> bool:
    strays = content.decode(errors="replace").count("\ufffd")
    return content.startswith(codecs.BOM_UTF8) or len(_UTF8_LETTER.findall(content)) >= strays


def _may_be_western(content: bytes) -> bool:
    is_json = content.lstrip().startswith((b"{", b"["))  # Which is Unicode by its standard.
    return not is_json and not _OTHER_SCRIPT.search(content)
