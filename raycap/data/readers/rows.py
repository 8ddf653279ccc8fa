"""A file's rows, in the one form in which every format gives them to every command."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raycap.config import DataConfig
from raycap.data.nested import steps_of
from raycap.data.readers.table import MatchLevel
from raycap.data.samples import BadSample
from raycap.storage import Location

SAMPLE_ROWS = 200

Row = dict[str, Any]
# Each row with its place, for messages. One that cannot be read is there as the reason why.
PlacedRows = Iterator[tuple[str, Row | BadSample]]


@dataclass(frozen=True)
class TableOptions:
    """What the user states about a table. The rest is inferred."""

    image_column: str | None = None
    caption_columns: tuple[str, ...] = ()
    split_column: str | None = None
    encoding: str | None = None
    format: str | None = None
    is_results: bool = False  # A model's, where `caption` beside `prediction` is the reference.
    is_strict: bool = True  # Without data.clean, take the texts and splits as they stand.

    @classmethod
    def of(cls, config: DataConfig) -> Self:
        captions = tuple(config.caption_column or ())
        columns = config.image_column, captions, config.split_column
        return cls(*columns, config.encoding, config.format, is_strict=config.clean)

    @property
    def named(self) -> list[str]:
        return [*filter(None, [self.image_column]), *self.caption_columns]

    def flag(self, name: str) -> str:
        return f"--results-{name}" if self.is_results else f"--{name}"

    def below(self, keys: list[str]) -> Self:
        """The columns without a first step among `keys`, which leads to the rows."""

        def rest(path: str | None) -> str | None:
            steps = steps_of(path or "")
            is_below = steps and steps[0] in map(str.lower, keys)
            return (".".join(steps[1:]) or None) if is_below else path

        captions = tuple(dict.fromkeys(filter(None, map(rest, self.caption_columns))))
        image, split = rest(self.image_column), rest(self.split_column)
        return replace(self, image_column=image, caption_columns=captions, split_column=split)


@dataclass
class Rows:
    file: Location
    format: str
    options: TableOptions  # Its columns are relative to a row, wherever that lies in the file.
    # Reads from the start. A format may leave out the columns that the argument does not name.
    read: Callable[[Sequence[str] | None], PlacedRows]
    header: list[str] = field(default_factory=list)
    match: MatchLevel = MatchLevel.EXACT  # As far as the layout tells. The columns may lower it.
    is_partial: bool = False
    sample_size: int = SAMPLE_ROWS

    def __iter__(self) -> PlacedRows:
        return self.read(None)

    def sample(self) -> list[Row]:
        first = itertools.islice(self, self.sample_size)
        return [row for _, row in first if isinstance(row, dict)]


def numbered_cells(cells: Sequence[Any]) -> Row:
    """A row without headings, whose columns are called 1, 2 and so on."""
    return {str(number): cell for number, cell in enumerate(cells, 1)}


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    # Not splitlines(), which breaks at characters that a caption may hold, and copies the text.
    for number, line in enumerate(re.finditer(r"(?m)^.*", text), 1):
        if line[0].strip():
            yield number, line[0]


def first_lines(text: str, count: int) -> list[str]:
    return [line for _, line in itertools.islice(numbered_lines(text), count)]
