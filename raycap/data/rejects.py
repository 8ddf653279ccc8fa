"""Count and list the rejected samples, and stop when there are too many."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from raycap.data.samples import NO_WORDS, Ambiguity, Problem, is_rejection
from raycap.errors import RaycapError
from raycap.storage import Location

REJECTS_FILE = "problems.json"
DEFAULT_LIMIT = 0.01
# One bad image puts a tiny dataset over 1%, so by default this many may always be rejected.
_ALWAYS_ALLOWED = 5


@dataclass(frozen=True)
class ReadStats:
    """How much of a dataset was read. All of that is either used or rejected."""

    unit: str  # "captions" of a caption file, or "samples" of shards.
    read: int
    used: int
    rejected: int

    @classmethod
    def of_shards(cls, used: int, problems: list[Problem], missing: float = 0.0) -> Self:
        """`missing` is the share of shards that are not there. Each counts as an average one."""
        rejected = sum(is_rejection(one) and one.cause != NO_WORDS for one in problems)
        rejected += round((used + rejected) * missing / (1 - missing))
        return cls("samples", used + rejected, used, rejected)

    def __str__(self) -> str:
        return f"{self.read:,} {self.unit} read = {self.used:,} used + {self.rejected:,} rejected"

    def limit_error(self, problems: list[Problem], limit: float | None) -> str | None:
        """The error message if more than the fraction `limit` was rejected, or else None."""
        share = self.rejected / max(self.read, 1)
        # One missing image costs five captions, and a missing shard all its samples.
        count = sum(map(is_rejection, problems)) if self.unit == "captions" else self.rejected
        few = min(count, self.rejected) <= _ALWAYS_ALLOWED and share < 0.5
        if limit is None and few:
            return None
        allowed = DEFAULT_LIMIT if limit is None else limit
        if share <= allowed:
            return None
        return (
            f"{self.rejected:,} of {self.read:,} {self.unit} ({share:.1%}) were rejected, and the "
            f"limit is {allowed * 100:g}%. Fix them, or go on without them with "
            f"--set data.max_rejected={math.ceil(100 * self.rejected / self.read) / 100:g}."
        )

    def check_limit(self, data: object, problems: list[Problem], limit: float | None) -> None:
        refuse_ambiguity(problems, limit)
        if excess := self.limit_error(problems, limit):
            # Problems come in the order of the reading steps, so the first few are of one kind.
            problems = list(filter(is_rejection, problems))
            spread = problems[:: max(math.ceil(len(problems) / 3), 1)]
            examples = "".join(f"\n  {problem.where}: {problem.cause}" for problem in spread)
            raise TooManyRejects(f"{data}: {excess}{examples}", problems)


def refuse_ambiguity(problems: list[Problem], limit: float | None, start: str = "") -> None:
    """Stop if a sample needs a flag, unless the user has set a `limit` for what is left out."""
    unclear = [problem for problem in problems if isinstance(problem, Ambiguity)]
    if unclear and limit is None:
        more = f" At least {len(unclear):,} need a flag." if len(unclear) > 1 else ""
        raise RaycapError(f"{start}{unclear[0].where}: {unclear[0].cause}.{more}")


class TooManyRejects(RaycapError):
    """Too much of a dataset is unusable."""

    def __init__(self, message: str, problems: list[Problem]) -> None:
        super().__init__(message, problems)
        self.message, self.problems = message, problems

    def __str__(self) -> str:
        return self.message


def write_rejects(file: Location, problems: list[Problem]) -> None:
    file.write_json(list(map(asdict, problems)))


@contextlib.contextmanager
def save_rejects_to(file: Location) -> Iterator[None]:
    """If the block raises for too many rejects, write them to `file` and name it in the error."""
    try:
        yield
    except TooManyRejects as error:
        write_rejects(file, error.problems)
        raise RaycapError(f"{error}\nAll are listed in {file}.") from None
