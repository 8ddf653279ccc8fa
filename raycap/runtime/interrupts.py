"""Ending a command from a thread that watches it, as Ctrl-C would, but with a cause."""

import signal
import threading
from typing import Any, Self

from raycap.errors import RaycapError


class Interrupter:
    """Only the main thread can be interrupted. In any other, `stop` does nothing."""

    def __init__(self) -> None:
        self.cause: BaseException | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Not SIGINT, which a shell's background jobs ignore.
            self._before[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, self._interrupt)
            self._before[signal.SIGTERM] = signal.getsignal(signal.SIGTERM)
        return self

    def __exit__(self, *_: object) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, handler or signal.SIG_DFL)
        if self.cause:
            raise self.cause from None

    def stop(self, cause: RaycapError) -> None:
        if self._before and not self.cause:
            self.cause = cause
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def catch_sigterm(self) -> None:
        """Call it after Ray starts, whose own handler aborts three seconds into the clean-up."""
        if self._before:
            signal.signal(signal.SIGTERM, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        self.cause = self.cause or SystemExit(128 + number)
        raise KeyboardInterrupt  # The one exception that Ray's blocking calls pass on.
