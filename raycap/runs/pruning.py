"""Deleting the cache's unused entries, safely beside commands that are starting.

A run's record says what it uses. Until it has one, a command holds a lock of its own, which it
takes while passing a gate. Pruning keeps the gate shut, and deletes nothing if such a lock is held.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs.cache_entries import CacheEntry, list_entries
from raycap.runs.folder import RunFolder
from raycap.storage import Location, thread_map
from raycap.storage.lock import Busy, locked


@contextlib.contextmanager
def keeping_cache(cache: Location) -> Iterator[None]:
    """Nothing is pruned while the block lasts."""
    file = cache / "locks" / "starting" / f"{uuid.uuid4().hex}.lock"
    try:
        with contextlib.ExitStack() as held:
            with _gate(cache):
                held.enter_context(locked(file, on_loss=lambda: None))
            yield
    finally:
        with contextlib.suppress(RaycapError, OSError):  # The next pruning removes it.
            file.remove()


def prune_cache(storage: Location) -> list[CacheEntry] | None:
    """Delete the entries that no run uses, and return them. None if a command is starting."""
    cache, lost = storage / "cache", threading.Event()
    with _gate(cache, lost.set):
        if _is_starting(storage):
            return None
        entries, troubles = list_entries(storage)
        if troubles:
            raise RaycapError(
                "Nothing was deleted, as it is unknown what these runs use. Repeat their "
                "`raycap run` commands, or delete them:\n  " + "\n  ".join(troubles)
            )

        def remove(file: Location) -> None:
            if lost.is_set():
                raise RaycapError(f"{cache}: its lock was taken over, so pruning has stopped.")
            file.remove()

        unused = [entry for entry in entries if entry.is_unused]
        # The markers go first, so that an interruption leaves nothing that passes for complete.
        thread_map(remove, [file for entry in unused for file in entry.markers])
        thread_map(remove, [file for entry in unused for file in entry.files])
        if cache.is_local:
            _remove_empty_folders(cache, unused)
    return unused


def _gate(
    cache: Location, on_loss: Callable[[], None] = lambda: None
) -> contextlib.AbstractContextManager[object]:
    return locked(cache / ".lock", on_loss, lambda: say(f"Waiting for the lock of {cache}"))


def _is_starting(storage: Location) -> bool:
    """Also tries the lock of each run without a record, which is all that older releases hold."""
    for file in (storage / "cache" / "locks" / "starting").children():
        if file.name.endswith(".lock"):
            if _is_held(file):
                return True
            file.remove()
    runs = (RunFolder(place) for place in storage.children() if place.name != "cache")
    unrecorded = (run for run in runs if run.lock.is_file() and not run.record.exists())
    return any(_is_held(run.lock) for run in unrecorded)


def _is_held(lock: Location) -> bool:
    try:
        with locked(lock, on_loss=lambda: None):
            return False
    except Busy:
        return True


def _remove_empty_folders(cache: Location, removed: list[CacheEntry]) -> None:
    """The folder of each kind stays, as a run that resumes may be about to write into it."""
    folders = {
        cache.path / above
        for entry in removed
        for folder in {file.parent for file in entry.files}
        for above in (Path(folder.relative_to(cache)) / "_").parents[:-2]
    }
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):  # It holds other files, or is a link.
            folder.rmdir()
