"""Bytes to text, in one call to charset-normalizer."""

import codecs
import io
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from raycap.errors import RaycapError
from raycap.progress import say

# The encodings that the library may choose, each with a handicap that is added to its `chaos`
# score. On equal terms, it reads most Spanish and Portuguese files as Windows-1250.
_HANDICAPS = {"utf_8": -math.inf, "cp1252": 0.0, "cp1250": 0.4}
# Only with zero bytes: any Chinese code page would pass for UTF-16.
_WIDE_HANDICAPS = _HANDICAPS | {"utf_8": -2.0, "utf_16_le": 0.0, "utf_16_be": 0.0}
_MAX_SCORE = 0.8  # Above it, the text is garbled.


class NotText(RaycapError):
    """Bytes are in no encoding that was recognised or named."""


class Text(NamedTuple):
    text: str  # With Unix line ends.
    guess: str | None = None  # The code page, if it was guessed.

    def warning(self, name: object) -> str:
        at = next((at for at, char in enumerate(self.text) if not char.isascii()), 0)
        example = " ".join(self.text[max(at - 15, 0) : at + 15].split())
        return (
            f"{name} is not UTF-8 and was read as {self.guess}, which gives '{example}'. "
            "If that is wrong, save it as UTF-8, or for a dataset set data.encoding."
        )


def decode(content: bytes, name: object, encoding: str | None = None) -> Text:
    """A byte-order mark overrules `encoding`. In stated UTF-8, a bad byte costs only its row."""
    stated = identify_sig_or_bom(content)[0] or encoding
    codec = codecs.lookup(stated or _detect(content)).name.removesuffix("-sig")
    try:
        text = content.decode(codec, "surrogateescape" if stated and codec == "utf-8" else "strict")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NotText(
            f"{name}:{line}: not {codec.upper()} text. "
            "Save the file as UTF-8, or for a dataset name its encoding with data.encoding."
        ) from error
    guess = codec.replace("cp", "Windows-") if codec.startswith("cp") and not stated else None
    return Text(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), guess)


def _detect(content: bytes) -> str:
    allowed = _WIDE_HANDICAPS if b"\0" in content else _HANDICAPS
    matches = from_bytes(
        content, threshold=math.inf, cp_isolation=list(allowed), preemptive_behaviour=False
    )
    scores = {name: x.chaos + allowed[name] for x in matches for name in x.could_be_from_charset}
    return min(scores := {"utf_8": _MAX_SCORE} | scores, key=scores.__getitem__)


def decode_and_warn(content: bytes, name: object) -> str:
    decoded = decode(content, name)
    if decoded.guess:
        say(f"Warning: {decoded.warning(name)}")
    return decoded.text


def read_lines(file: Path | None) -> Iterator[str]:
    """Of a file, or of standard input. That is read as it comes, so no code page is guessed."""
    try:
        text = io.StringIO(decode_and_warn(file.read_bytes(), file)) if file else sys.stdin
    except OSError as error:
        raise RaycapError(f"{file}: cannot be read: {error.strerror}.") from error
    if isinstance(text, io.TextIOWrapper):
        marked = identify_sig_or_bom(text.buffer.peek(4))[0]
        text.reconfigure(encoding=marked or "utf-8", errors="surrogateescape", newline=None)
    for number, line in enumerate(text, 1):
        if any("\udc80" <= char <= "\udcff" for char in line):
            raise RaycapError(f"{file or 'standard input'}:{number}: not UTF-8 text. Convert it.")
        yield line.removeprefix("\ufeff").removesuffix("\n")
