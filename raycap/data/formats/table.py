"""The caption table that every format fills: a record for each image, and what was rejected."""

import codecs
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from raycap.data.samples import BadSample, Entry, Problem, Record
from raycap.errors import RaycapError
from raycap.storage import Location

_MARKED_ENCODINGS = ((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def read_text(file: Location) -> str:
    """The text of a caption file, with Unix line ends."""
    content = file.read_bytes()
    marked = (name for mark, name in _MARKED_ENCODINGS if content.startswith(mark))
    try:
        text = content.decode(next(marked, "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RaycapError(f"{file}:{line}: not UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that a caption may hold.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


@dataclass
class CaptionTable:
    file: Location
    format: str
    records: dict[str, Record] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    only_listed: bool = False  # Images that the source puts in no split are left out.

    @contextlib.contextmanager
    def row(self, where: str) -> Iterator[None]:
        """A BadSample in the block rejects this row alone."""
        try:
            yield
        except BadSample as error:
            self.problems.append(Problem(where, str(error)))

    def add(self, entry: Entry, where: str) -> None:
        """Rows of one image merge, wherever they stand."""
        dropped = entry.drop_wordless()
        if not (entry.captions or entry.paragraphs):
            raise BadSample(f"{entry.file_name} has no caption with words")
        self.problems += [Problem(where, f"a caption of {entry.file_name} has no words")] * dropped
        name = entry.file_name.strip().replace("\\", "/").removeprefix("./")
        entry.image_id = name if entry.image_id == entry.file_name else entry.image_id
        entry.file_name = name
        first = self.records.setdefault(entry.file_name, Record(entry, where)).entry
        if first is entry:
            return
        if first.split and entry.split and first.split != entry.split:
            raise BadSample(f"{entry.file_name} is in {entry.split} here and {first.split} above")
        first.split = first.split or entry.split
        first.captions += entry.captions
        first.paragraphs += entry.paragraphs
        first.tags = list(dict.fromkeys(first.tags + entry.tags))
