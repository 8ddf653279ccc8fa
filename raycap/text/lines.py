"""Captions, a line each, from a file or standard input."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path

from raycap.errors import RaycapError
from raycap.plaintext import decode_and_warn


def read_lines(file: Path | None) -> Iterator[str]:
    if not file and sys.stdin.isatty():  # Each line as it is typed.
        return (line.removesuffix("\n") for line in sys.stdin)
    name = file or "standard input"
    try:
        content = file.read_bytes() if file else sys.stdin.buffer.read()
    except OSError as error:
        raise RaycapError(f"{name}: cannot be read: {error.strerror}.") from error
    return (line.removesuffix("\n") for line in io.StringIO(decode_and_warn(content, name)))
