"""Bytes to text, in one call to charset-normalizer."""

import codecs
import io
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from raycap.errors import RaycapError
from raycap.progress import say

# The encodings that the library may choose, each with a handicap that is added to its `chaos`
# score. On equal terms, it reads most Spanish and Portuguese files as Windows-1250.
_HANDICAPS = {"utf_32": -math.inf, "utf_16": -math.inf, "utf_8": -2.5, "cp1252": 0.0}
_HANDICAPS |= {"cp1250": 0.4, "utf_16_le": 0.5, "utf_16_be": 0.5}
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
    """A byte-order mark overrules `encoding`.

    Where `encoding` is UTF-8, bad bytes become lone surrogates, which cost only their row.
    """
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=list(_HANDICAPS), threshold=math.inf, preemptive_behaviour=False
    )
    scores = {
        charset: match.chaos + _HANDICAPS[charset]
        for match in matches
        for charset in match.could_be_from_charset
        if match.bom or not encoding
    }
    scores.setdefault(encoding or "utf_8", _MAX_SCORE)
    best = min(scores, key=scores.__getitem__)
    lenient = encoding and codecs.lookup(best).name.startswith("utf-8")
    try:
        text = content.decode(best, "surrogateescape" if lenient else "strict")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NotText(
            f"{name}:{line}: not {(encoding or 'UTF-8').upper()} text. "
            "Save the file as UTF-8, or for a dataset name its encoding with data.encoding."
        ) from error
    guess = best.replace("cp", "Windows-") if best.startswith("cp") and not encoding else None
    return Text(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), guess)


def decode_and_warn(content: bytes, name: object) -> str:
    decoded = decode(content, name)
    if decoded.guess:
        say(f"Warning: {decoded.warning(name)}")
    return decoded.text


def read_lines(file: Path | None) -> Iterator[str]:
    """Of a file, or of standard input."""
    if not file and sys.stdin.isatty():  # Each line as it is typed.
        return (line.removesuffix("\n") for line in sys.stdin)
    name = file or "standard input"
    try:
        content = file.read_bytes() if file else sys.stdin.buffer.read()
    except OSError as error:
        raise RaycapError(f"{name}: cannot be read: {error.strerror}.") from error
    return (line.removesuffix("\n") for line in io.StringIO(decode_and_warn(content, name)))
