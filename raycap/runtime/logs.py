"""Sends Ray's log lines and Python's warnings to a file, away from the user's terminal."""

import contextlib
import io
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from raycap.errors import RaycapError
from raycap.storage import Location

_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune", "py.warnings")


@contextlib.contextmanager
def logs_to(target: Location) -> Iterator[None]:
    # These install their handlers on import, which must come before we replace them.
    import ray.data
    import ray.train
    import ray.tune  # noqa: F401

    with _appending(target) as file, contextlib.redirect_stdout(file), _native_errors_to(file):
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]
        handler.setLevel(logging.INFO)
        before = {name: logging.getLogger(name).handlers for name in _LOGGERS}
        for name in _LOGGERS:
            logging.getLogger(name).handlers = [handler]
        levels = {name: logging.getLogger(name).level for name in _LOGGERS}
        logging.getLogger("ray").setLevel(logging.INFO)
        logging.captureWarnings(True)
        try:
            yield
        finally:
            logging.captureWarnings(False)
            for name, handlers in before.items():
                logging.getLogger(name).handlers = handlers
                logging.getLogger(name).setLevel(levels[name])


@contextlib.contextmanager
def _native_errors_to(file: io.TextIOBase) -> Iterator[None]:
    """Ray's C++ core writes to descriptor 2. Python's stderr moves to a copy of it meanwhile."""
    with contextlib.ExitStack() as stack:
        sys.stderr.flush()
        copy = stack.enter_context(os.fdopen(os.dup(2), "w", 1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(copy))
        os.dup2(file.fileno(), 2)
        stack.callback(os.dup2, copy.fileno(), 2)
        yield


@contextlib.contextmanager
def _appending(target: Location) -> Iterator[io.TextIOBase]:
    with tempfile.TemporaryDirectory() as spool:
        path = Path(target.path) if target.is_local else Path(spool, target.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not target.is_local and target.is_file():
            path.write_bytes(target.read_bytes())
        file = path.open("a", buffering=1, encoding="utf-8")
        try:
            yield file
        finally:
            # A full disk or an outage has its own message, which this must not replace.
            with contextlib.suppress(OSError, RaycapError):
                file.close()
                if not target.is_local:
                    target.write_bytes(path.read_bytes())
