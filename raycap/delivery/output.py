"""The interface of every kind of output, and how outputs compare locations despite links."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

Line = dict[str, Any]  # As `raycap caption --json` prints it.


@dataclass(frozen=True)
class SourceImage:
    name: str  # As it is printed.
    image_id: int | str
    relative: str  # Its path below the folder that holds all that the user named.
    file: Location | None = None  # None inside a shard, a zip file or a table.
    content: bytes | None = field(default=None, repr=False)  # Set if it has no file.

    @property
    def data(self) -> bytes | Location:
        return self.file if self.file and self.content is None else self.content or b""

    def read_bytes(self) -> bytes:
        try:
            return self.data if isinstance(self.data, bytes) else self.data.read_bytes()
        except RaycapError as error:
            if self.file and not self.file.is_local:
                raise  # A failure of the remote store says nothing about the image.
            raise BadSample(str(error).removeprefix(f"{self.file}: ").rstrip(".")) from error


@dataclass(frozen=True)
class Sources:
    """All that a command is about to read."""

    files: list[SourceImage]
    folders: list[Location]  # Those whose images are all taken.
    archives: Sequence[object]  # The shards, zip files and tables that hold other images.


class Output(ABC):
    """`wants` and `write` raise BadSample for what concerns only the one image."""

    skip_reason: str  # Ends the sentence that counts the skipped images.

    def check(self, sources: Sources) -> None:  # noqa: B027
        """Called first, to refuse sources that do not suit this output."""

    @abstractmethod
    def wants(self, image: SourceImage) -> bool:
        """False if the image has its caption here already. Asked once, before the model runs."""

    @abstractmethod
    def write(self, image: SourceImage, line: Line) -> None: ...

    def checkpoint(self) -> None:  # noqa: B027
        """Called between batches."""

    def close(self, is_complete: bool) -> None:  # noqa: B027
        """Called last, after Ctrl-C or an error too."""


def resolved(place: Location) -> Location:
    return Location(os.path.realpath(place.path)) if place.is_local else place


def real_name(file: Location) -> Location:
    """Resolve only the folder: a link to a file is a separate image, with a separate sidecar."""
    return resolved(file.parent) / file.name


def with_parents(folder: Location) -> list[Location]:
    names = folder.uri.split("/")
    return [Location("/".join(names[:end]) or "/") for end in range(len(names), 0, -1)]


def common_folder(folders: Iterable[Location]) -> Location:
    """The deepest folder above all. os.path.commonpath would spoil a URI's two slashes."""
    columns = zip(*(folder.uri.split("/") for folder in folders), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, columns)
    return Location("/".join(names[0] for names in shared))


def check_writable(folder: Location) -> None:
    """Raise BadSample unless files can be made in the folder, which need not exist yet."""
    is_writable = not folder.uri.startswith(("http://", "https://", "hf://"))
    if folder.is_local:
        nearest = next(filter(Location.exists, with_parents(folder)))
        is_writable = nearest.is_dir() and os.access(nearest.path, os.W_OK, effective_ids=True)
    if not is_writable:
        raise BadSample(f"{folder} is no folder that can be written to")
