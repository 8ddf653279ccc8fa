"""Telling whether two locations are the same file, or one is inside the other, despite links."""

import os

from raycap.storage import Location


def resolved(place: Location) -> Location:
    return Location(os.path.realpath(place.path)) if place.is_local else place


def real_name(file: Location) -> Location:
    """With its folder resolved. A link to a file is an image of its own, with its own sidecar."""
    return resolved(file.parent) / file.name


def is_below(file: Location, folder: Location) -> bool:
    return file.uri.startswith(f"{folder.uri.rstrip('/')}/")
