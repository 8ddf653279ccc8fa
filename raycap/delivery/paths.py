"""Telling whether two locations are the same file, or one is inside the other, despite links."""

import itertools
import os
from collections.abc import Iterable

from raycap.data.samples import BadSample
from raycap.storage import Location


def resolved(place: Location) -> Location:
    return Location(os.path.realpath(place.path)) if place.is_local else place


def real_name(file: Location) -> Location:
    """With its folder resolved. A link to a file is an image of its own, with its own sidecar."""
    return resolved(file.parent) / file.name


def is_below(file: Location, folder: Location) -> bool:
    return file.uri.startswith(f"{folder.uri.rstrip('/')}/")


def with_parents(folder: Location) -> list[Location]:
    names = folder.uri.split("/")
    return [Location("/".join(names[:end]) or "/") for end in range(len(names), 0, -1)]


def common_folder(folders: Iterable[Location]) -> Location:
    """Not os.path.commonpath, which would spoil a URI's two slashes."""
    columns = zip(*(folder.uri.split("/") for folder in folders), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, columns)
    return Location("/".join(names[0] for names in shared))


def check_writable(folder: Location) -> None:
    """Before the model runs. A folder that does not exist yet is made in the nearest that does."""
    is_writable = not folder.uri.startswith(("http://", "https://", "hf://"))
    if folder.is_local:
        nearest = next(filter(Location.exists, with_parents(folder)))
        is_writable = nearest.is_dir() and os.access(nearest.path, os.W_OK, effective_ids=True)
    if not is_writable:
        raise BadSample(f"{folder} is no folder that can be written to")
