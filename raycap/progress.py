"""Progress on standard error: a bar in a terminal, and plain lines in a job's log."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

SECONDS_BETWEEN_LINES = 20.0
_SECONDS_WORTH_A_LINE = 2.0
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n")}, "�")


def sanitize(text: object) -> str:
    """Messages quote users' file names and captions, which must not steer the terminal."""
    return str(text).translate(_CONTROLS).encode(errors="replace").decode()


def say(message: str) -> None:
    print(sanitize(message), file=sys.stderr, flush=True)


def warn_of_ignored(ignored: Mapping[str, str], given: Iterable[str]) -> None:
    """Warn of the `given` settings that are among the `ignored`, which come with their reasons."""
    by_reason: dict[str, list[str]] = {}
    for name in given:
        if name in ignored:
            by_reason.setdefault(ignored[name], []).append(name)
    for reason, names in by_reason.items():
        verb = "has" if len(names) == 1 else "have"
        say(f"Warning: {', '.join(names)} {verb} no effect, as {reason}.")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def describe_settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


@contextlib.contextmanager
def in_background(watch: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Run `watch` in a thread. Its last argument is an Event that is set when the block ends."""
    done = threading.Event()
    thread = threading.Thread(target=watch, args=(*arguments, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _speed(per_second: float) -> str:
    return f"{60 * per_second:.1f}/min" if 0 < per_second < 0.1 else f"{per_second:,.1f}/s"


class Progress:
    """Counts work, and shows its rate and the time left."""

    def __init__(
        self, title: str, total: int | None, unit: str, done: int = 0, bar: bool = True
    ) -> None:
        """Work that prints results as it goes can have no `bar`."""
        self._wants_bar = bar
        self.title, self.total, self.unit = title, total, unit
        self.done = self._done_before = done
        self._started = self._updated = self._printed = time.monotonic()
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if self._wants_bar and sys.stderr.isatty():
            self._live = Live(
                console=Console(stderr=True),
                get_renderable=self._bar,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._live:
            self._live.stop()
        count, seconds = self.done - self._done_before, time.monotonic() - self._started
        if error_type is None and count and seconds >= _SECONDS_WORTH_A_LINE:
            took, unit = duration(seconds), self.unit.removesuffix("s") if count == 1 else self.unit
            say(f"{self.title}: {count:,} {unit} in {took}, {_speed(count / seconds)}")

    def advance(self, count: int = 1) -> None:
        self.done += count
        self._updated = time.monotonic()
        if not self._live and self._updated - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = self._updated
            say(f"{self.title}: {self._status()}")

    def _status(self) -> str:
        rate = (self.done - self._done_before) / max(self._updated - self._started, 1e-6)
        if self.total is None:
            return f"{self.done:,} {self.unit}, {_speed(rate)}"
        count = f"{self.done:,}/{self.total:,} {self.unit}"
        if rate <= 0:
            return count
        return f"{count}, {_speed(rate)}, {duration(max(self.total - self.done, 0) / rate)} left"

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=self.total, completed=self.done, width=24)
        row.add_row(Text(self.title, style="bold"), bar, Text(self._status()))
        return row
