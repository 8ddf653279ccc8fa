"""`raycap cache`: what a storage's cache holds, and deleting what no run uses."""

from typing import Annotated

from typer import Option

from raycap.cli.output import plain
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs.cache_entries import CacheEntry, list_entries
from raycap.runs.pruning import prune_cache
from raycap.storage import Location


def cache(
    storage: Annotated[
        str, Option(help="Folder for runs and their cache, local or s3://.", metavar="URI")
    ] = "runs",
    prune: Annotated[bool, Option("--prune", help="Delete the entries that no run uses.")] = False,
) -> None:
    """List the cache's entries, or delete those that no run uses.

    Shows each entry's size and the runs in --storage that use it. --prune is safe while other
    commands work there, and leaves any file that raycap did not write.
    """
    place = Location.of(storage)
    if not place.is_dir():
        raise RaycapError(f"{place}: no such folder. Name the --storage of your runs.")
    if not (place / "cache").is_dir():
        print(f"{place} has no cache.")
    elif prune:
        _prune(place)
    else:
        _list(place)


def _list(storage: Location) -> None:
    entries, troubles = list_entries(storage)
    _print_entries(entries)
    summary = f"{_size(entries)} in {storage / 'cache'}"
    for trouble in troubles:
        say(f"Warning: it is unknown what a run uses, so nothing can be pruned. {trouble}")
    if not troubles:
        summary += f", of which --prune would delete {_size([x for x in entries if x.is_unused])}"
    print(f"{summary}.")


def _prune(storage: Location) -> None:
    removed = prune_cache(storage)
    if removed is None:
        print("Nothing was deleted, as another command is preparing its data. Repeat this later.")
        return
    _print_entries(removed)
    print(f"Deleted {_size(removed)} from {storage / 'cache'}.")


def _print_entries(entries: list[CacheEntry]) -> None:
    if not entries:
        return
    width = max(len(plain(entry.name)) for entry in entries)
    print(f"{'entry':{width}}  {'files':>7}  {'size':>9}  used by")
    for entry in entries:
        users = ", ".join(entry.runs) or ("no run" if entry.is_known else "unknown, so it is kept")
        figures = f"{len(entry.files):>7,}  {_size([entry]):>9}"
        print(f"{plain(entry.name):{width}}  {figures}  {plain(users)}")


def _size(entries: list[CacheEntry]) -> str:
    size = sum(entry.size for entry in entries)
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"
