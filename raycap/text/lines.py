"""Captions, a line each, from a file or standard input."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from raycap.errors import RaycapError


def read_lines(file: Path | None) -> Iterator[str]:
    """UTF-8, or UTF-16 with its byte-order mark; any line ends."""
    name = file or "standard input"
    try:
        source = file.open("rb") if file else contextlib.nullcontext(sys.stdin.buffer)
    except OSError as error:
        raise RaycapError(f"{name}: cannot be read: {error.strerror}.") from error
    with source as raw:
        assert isinstance(raw, io.BufferedReader)
        wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Escaping bad bytes, rather than failing on them at once, lets us name their line.
        text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape")
        for number, line in enumerate(text, 1):
            if not line.isascii() and any("\udc80" <= char <= "\udcff" for char in line):
                raise RaycapError(f"{name}:{number}: not UTF-8 text. Save it as UTF-8.")
            yield line.removesuffix("\n")
