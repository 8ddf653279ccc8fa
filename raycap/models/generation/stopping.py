"""Ending a search from outside it, as the server does when a client leaves or its time is up.

A thread cannot be interrupted, so every search asks once a step.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_condition = ContextVar[Callable[[], bool]]("condition", default=lambda: False)


class _Stopped(BaseException):
    """No `Exception`, so that nothing takes it for a failure and tries again."""


@contextlib.contextmanager
def stopping_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Leave the block, without an error, at the first step of a search at which that holds."""
    earlier = _condition.set(condition)
    try:
        with contextlib.suppress(_Stopped):
            yield
    finally:
        _condition.reset(earlier)


def stop_if_asked() -> None:
    if _condition.get()():
        raise _Stopped
