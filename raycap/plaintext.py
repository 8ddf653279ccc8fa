"""Bytes to text. Where neither the file nor the user states an encoding, chardet detects it.

A code page can only be guessed, and much ASCII around a few words misleads the guess. So it is
made twice, from the text as it stands and from those words' cells alone. Where the two readings
differ and the words are few, the user is asked.
"""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import chardet

from raycap.errors import RaycapError

# UTF-32 comes before UTF-16, as one of its marks begins with one of UTF-16's.
_BYTE_ORDER_MARKS: dict[str, tuple[bytes, ...]] = {
    "utf-8": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
DATASET_SETTING, _FLAG = "data.encoding, if it is part of a dataset", "--encoding"
# Five times a dataset's longest caption. Parsing takes about 400 bytes for each character.
MAX_LINE_LENGTH = 100_000
_BLOCK = 4096  # In bytes. A whole number of characters in UTF-16 and UTF-32.
_HIGH_BYTES = bytes(range(0x80, 0x100))
_REST_OF_CELL = re.compile(rb'[\x80-\xff][^\r\n\t,"]*')
_SAMPLE_CELLS = 300
_NEARLY = 0.95
# Counts of bytes that are not ASCII: too few to overrule Windows-1252, and enough to be sure.
_FEW_BYTES, _MANY_BYTES = 2, 200


class NotText(RaycapError):
    """A file's text encoding could not be detected, or is not the stated one."""


class UnsureEncoding(NotText):
    """A file reads differently in two encodings, and either could be meant."""


def decode_text(
    content: bytes, name: object, encoding: str | None = None, setting: str = DATASET_SETTING
) -> str:
    """The text, with Unix line ends. A byte-order mark overrules `encoding`.

    A stray byte in UTF-8 becomes a lone surrogate, so that it costs only its row. `setting` is what
    the user states an encoding with, for messages.
    """
    codec = _byte_order_mark(content) or encoding or detect_encoding(content, name, setting)
    codec = codecs.lookup(codec).name.removesuffix("-sig")
    try:
        text = content.decode(codec, "surrogateescape" if codec == "utf-8" else "strict")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(codec).count("\n") + 1
        raise _not_text(f"{name}:{line}", error, codec, setting) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def detect_encoding(content: bytes, name: object, setting: str = DATASET_SETTING) -> str:
    """The encoding of text without a byte-order mark, unless that is in doubt."""
    guess = _detect(content)
    if guess and (guess.startswith("utf") or content.isascii()):
        return guess
    if guess and _is_mostly_utf8(content):
        return "utf-8"
    cells = _cells_beyond_ascii(content) if guess else []
    sample = b"\n".join(cells)
    if not (guess and (likeliest := _likeliest(sample))):
        raise NotText(
            f"{name}: its text encoding could not be detected, so it may be no text, or cut short. "
            f"Save it as UTF-8, or name its encoding with {setting}."
        )
    best, *rivals = likeliest
    if best == "cp1252":  # Turkish differs from it in six letters, which are Icelandic there.
        rivals.append("cp1254")
    if _high_bytes(sample) >= _MANY_BYTES:
        rivals = []
    else:
        rivals += [guess, "cp1252"] if _high_bytes(sample) <= _FEW_BYTES else [guess]
    for cell in cells:
        is_utf8 = re.search(rb"[a-z]{2}", cell) and cell.decode(errors="ignore").encode() == cell
        for rival in ["utf-8"] if is_utf8 else rivals:
            one, other = (cell.decode(codec, "replace") for codec in (best, rival))
            if one != other:
                raise UnsureEncoding(
                    f"{name}: is not all UTF-8, and reads {one[:150]!r} in {best} but "
                    f"{other[:150]!r} in {rival}. Save it as UTF-8, or name its encoding with "
                    f"{setting}."
                )
    return best


def _high_bytes(content: bytes) -> int:
    return len(content) - len(content.translate(None, _HIGH_BYTES))


def _is_mostly_utf8(content: bytes) -> bool:
    """A code page's letters rarely form UTF-8 sequences: under half of them, even in Chinese."""
    valid = _high_bytes(content.decode(errors="ignore").encode())
    return valid >= 2 * (_high_bytes(content) - valid)


def _cells_beyond_ascii(content: bytes) -> list[bytes]:
    """The first distinct cells or lines that hold other bytes than ASCII."""
    cells: dict[bytes, None] = {}
    for found in _REST_OF_CELL.finditer(content):
        before = content[max(found.start() - 100, 0) : found.start()]
        cells[re.split(rb'[\r\n\t,"]', before)[-1] + found[0]] = None
        if len(cells) == _SAMPLE_CELLS:
            break
    return list(cells)


def _byte_order_mark(content: bytes) -> str | None:
    """The encoding that a file states for itself."""
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if content.startswith(marks):
            return encoding
    return None


def _detect(content: bytes) -> str | None:
    # chardet judges a code page by 16 kB, which must hold some words, and not only file names.
    non_ascii = None if content.isascii() else re.search(rb"[\x80-\xff]", content)
    start = non_ascii.start() // _BLOCK * _BLOCK if non_ascii else 0
    return next(iter(_likeliest(content[start:])), None)


def _likeliest(content: bytes) -> list[str]:
    """The best fitting encoding, and those that fit nearly as well."""
    ranked = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=max(len(content), 1),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )
    least = _NEARLY * ranked[0]["confidence"]
    return [one["encoding"] for one in ranked if one["encoding"] and one["confidence"] >= least]


def _not_text(where: object, error: UnicodeDecodeError, codec: str, setting: str) -> NotText:
    if codec.startswith(("utf-16", "utf-32")) and error.end == len(error.object):
        return NotText(f"{where}: its {codec.upper()} text ends within a character. Copy it again.")
    return NotText(
        f"{where}: not {codec.upper()} text. Save it as UTF-8, or name its encoding with {setting}."
    )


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
        text = decode_text(file.read_bytes(), file, encoding, _FLAG)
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
