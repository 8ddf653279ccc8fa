"""Counting what was left out, listing it, and stopping when it is too much."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from raycap.data.samples import WORDLESS, Problem
from raycap.errors import RaycapError
from raycap.storage import Location

REJECTS_FILE = "problems.json"
DEFAULT_LIMIT = 0.01
# In a tiny set one bad image is already over the limit. So this many pass, if most is usable.
_GRACE = 5


@dataclass(frozen=True)
class Account:
    """read = used + rejected."""

    unit: str  # "captions" of a caption file, or "samples" of shards.
    read: int
    used: int
    rejected: int

    @classmethod
    def of_shards(cls, used: int, problems: list[Problem]) -> Self:
        rejected = sum(problem.cause != WORDLESS for problem in problems)
        return cls("samples", used + rejected, used, rejected)

    def __str__(self) -> str:
        return f"{self.read:,} {self.unit} read = {self.used:,} used + {self.rejected:,} rejected"

    def excess(self, problems: list[Problem], limit: float | None) -> str | None:
        """Why this is more than `limit` allows, if it is."""
        share = self.rejected / max(self.read, 1)
        few = min(len(problems), self.rejected) <= _GRACE and share < 0.5
        if limit is None and few:
            return None
        if share <= (allowed := DEFAULT_LIMIT if limit is None else limit):
            return None
        return (
            f"{self.rejected:,} of {self.read:,} {self.unit} ({share:.1%}) were rejected, and the "
            f"limit is {allowed * 100:g}%. Mend them, or go on without them with "
            f"--set data.max_rejected={math.ceil(100 * self.rejected / self.read) / 100:g}."
        )

    def enforce(self, data: object, problems: list[Problem], limit: float | None) -> None:
        if excess := self.excess(problems, limit):
            examples = [f"\n  {problem.where}: {problem.cause}" for problem in _varied(problems)]
            raise Rejected(f"{data}: {excess}{''.join(examples)}", problems)


class Rejected(RaycapError):
    """Too much of a dataset is unusable."""

    def __init__(self, message: str, problems: list[Problem]) -> None:
        super().__init__(message, problems)
        self.message, self.problems = message, problems

    def __str__(self) -> str:
        return self.message


def write_rejects(file: Location, problems: list[Problem]) -> None:
    file.write_json(list(map(asdict, problems)))


@contextlib.contextmanager
def listed_in(file: Location) -> Iterator[None]:
    """If the block stops for its rejects, write them to `file` and say so."""
    try:
        yield
    except Rejected as error:
        write_rejects(file, error.problems)
        raise RaycapError(f"{error}\nAll are listed in {file}.") from None


def _varied(problems: list[Problem]) -> list[Problem]:
    """One each of up to three kinds, told by how their causes end."""
    kinds: dict[str, Problem] = {}
    for problem in problems:
        kinds.setdefault(problem.cause[-12:], problem)
    return list(kinds.values())[:3]
