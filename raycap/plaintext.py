"""Bytes to text. Where neither the file nor the user states an encoding, chardet detects it.

It checks the whole file for UTF-8, but judges a code page by 16 kB. So a code page is a guess, of
which the user is warned.
"""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import chardet

from raycap.errors import RaycapError
from raycap.progress import say

# UTF-32 comes before UTF-16, as one of its marks begins with one of UTF-16's.
_BYTE_ORDER_MARKS: dict[str, tuple[bytes, ...]] = {
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_SETTING, _FLAG = "data.encoding, if it is part of a dataset", "--encoding"
# Five times a dataset's longest caption. Parsing takes about 400 bytes for each character.
MAX_LINE_LENGTH = 100_000
_BLOCK = 4096  # In bytes. A whole number of characters in UTF-16 and UTF-32.


class NotText(RaycapError):
    """A file's text encoding could not be detected, or is not the stated one."""


class Text(NamedTuple):
    text: str  # With Unix line ends.
    guess: str | None = None  # The code page, if it was guessed.

    def warning(self, name: object, setting: str = _SETTING) -> str:
        non_ascii = re.search(r"[^\0-\x7f]", self.text)
        at = non_ascii.start() if non_ascii else 0
        example = " ".join(self.text[max(at - 15, 0) : at + 15].split())
        return (
            f"{name} is not UTF-8 and was read as {self.guess}, which gives '{example}'. "
            f"If that is wrong, save it as UTF-8, or name its encoding with {setting}."
        )


def decode(
    content: bytes, name: object, encoding: str | None = None, setting: str = _SETTING
) -> Text:
    """A byte-order mark overrules `encoding`. In stated UTF-8, a bad byte costs only its row.

    `setting` is what the user states an encoding with, for messages.
    """
    stated = _byte_order_mark(content) or encoding
    if not (codec := stated or _detect(content)):
        raise NotText(
            f"{name}: its text encoding could not be detected, so it may be no text, or cut short. "
            f"Save it as UTF-8, or name its encoding with {setting}."
        )
    codec = codecs.lookup(codec).name.removesuffix("-sig")
    try:
        text = content.decode(codec, "surrogateescape" if stated and codec == "utf-8" else "strict")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(codec, "replace").count("\n") + 1
        raise _not_text(f"{name}:{line}", error, codec, setting) from error
    is_certain = stated or codec.startswith("utf") or text.isascii()
    guess = None if is_certain else codec.upper().replace("CP", "Windows-")
    return Text(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), guess)


def _byte_order_mark(content: bytes) -> str | None:
    """The encoding that a file states for itself."""
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if content.startswith(marks):
            return encoding
    return None


def _detect(content: bytes) -> str | None:
    # Those 16 kB must hold some words: a COCO file lists all its images before the first caption.
    non_ascii = None if content.isascii() else re.search(rb"[\x80-\xff]", content)
    start = non_ascii.start() // _BLOCK * _BLOCK if non_ascii else 0
    return chardet.detect(
        content[start:],
        max_bytes=max(len(content), 1),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]


def _not_text(where: object, error: UnicodeDecodeError, codec: str, setting: str) -> NotText:
    if codec.startswith(("utf-16", "utf-32")) and error.end == len(error.object):
        return NotText(f"{where}: its {codec.upper()} text ends within a character. Copy it again.")
    return NotText(
        f"{where}: not {codec.upper()} text. Save it as UTF-8, or name its encoding with {setting}."
    )


def decode_and_warn(
    content: bytes, name: object, encoding: str | None = None, setting: str = _SETTING
) -> str:
    decoded = decode(content, name, encoding, setting)
    if decoded.guess:
        say(f"Warning: {decoded.warning(name, setting)}")
    return decoded.text


def check_encoding(name: str | None, flag: str) -> None:
    try:
        b"a".decode(name or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise RaycapError(f"{flag}: '{name}' is no text encoding. Try cp1252 or gbk.") from None


def read_lines(file: Path | None, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file, or without one, those of standard input."""
    check_encoding(encoding, _FLAG)
    name = file or "standard input"
    lines = _file_lines(file, encoding) if file else _piped_lines(encoding)
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise RaycapError(
                f"{name}:{number}: the line is over {MAX_LINE_LENGTH:,} characters. "
                "Give one caption a line."
            )
        if re.search("[\udc80-\udcff]", line):
            raise NotText(f"{name}:{number}: not UTF-8 text. Name its encoding with {_FLAG}.")
        yield line.removeprefix("\ufeff")


def _file_lines(file: Path, encoding: str | None) -> Iterator[str]:
    try:
        text = decode_and_warn(file.read_bytes(), file, encoding, _FLAG)
    except OSError as error:
        raise RaycapError(f"{file}: cannot be read: {error.strerror}.") from error
    return (line[0].removesuffix("\n") for line in re.finditer(r".*\n|.+", text))


def _piped_lines(encoding: str | None) -> Iterator[str]:
    stream, codec = sys.stdin, "utf-8"
    if isinstance(stream, io.TextIOWrapper):
        head = stream.buffer.peek()
        stated = _byte_order_mark(head) or encoding
        codec = codecs.lookup(stated or _detect(head) or "utf-8").name
        # Lines are read as they come, and the first few say too little about a code page.
        if not stated and not codec.startswith("utf"):
            codec = "utf-8"
        errors = "surrogateescape" if codec.startswith("utf-8") else "strict"
        stream.reconfigure(encoding=codec, errors=errors, newline=None)
    try:
        while line := stream.readline(MAX_LINE_LENGTH + 1):
            yield line.removesuffix("\n")
    except UnicodeDecodeError as error:
        raise _not_text("standard input", error, codec, _FLAG) from error
