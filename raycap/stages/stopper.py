"""Ending a command from a thread that watches it, as Ctrl-C would, but with a cause."""

import signal
import threading
from types import TracebackType
from typing import Any, Self

from raycap.errors import RaycapError


class Stopper:
    """Only the main thread can be interrupted. In any other, `stop` does nothing."""

    def __init__(self) -> None:
        self.cause: RaycapError | None = None
        self._before: Any = None
        self._armed = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Not SIGINT, which a shell's background jobs ignore.
            self._before = signal.signal(signal.SIGUSR2, self._interrupt)
            self._armed = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, _: TracebackType | None
    ) -> None:
        if self._armed:
            self._armed = False
            signal.signal(signal.SIGUSR2, self._before or signal.SIG_DFL)
        if self.cause:
            raise self.cause from None

    def stop(self, cause: RaycapError) -> None:
        if self._armed and not self.cause:
            self.cause = cause
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def _interrupt(self, *_: object) -> None:
        raise KeyboardInterrupt  # The one exception that Ray's blocking calls pass on.
