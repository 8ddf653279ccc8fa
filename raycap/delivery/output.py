"""The interface of every kind of output, its report, and how locations compare despite links."""

import contextlib
import enum
import errno
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raycap.data.authors import Note, picture_digest
from raycap.data.readers.existing import ExistingCaptions
from raycap.data.review import ReviewRow
from raycap.data.samples import BadSample
from raycap.delivery.ledger import Ledger
from raycap.errors import RaycapError
from raycap.progress import counted, say
from raycap.storage import Location, fingerprint

_MOST_NAMES = 10

Line = dict[str, Any]  # As `raycap caption --json` prints it.


@dataclass(frozen=True)
class SourceImage:
    name: str  # As it is printed.
    image_id: int | str
    relative: str  # Its path below the folder that holds all that the user named.
    file: Location | None = None  # None inside a shard, a zip file or a table.
    content: bytes | None = field(default=None, repr=False)  # Set if it has no file.
    version: str = ""  # Of its file, from before `content` was read.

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

    @functools.cached_property
    def picture(self) -> str:
        return picture_digest(self.read_bytes())

    def current_version(self) -> str:
        return fingerprint(self.file.stamp()) if self.file else ""

    def gave(self, note: Note, maker: str) -> bool:
        """Whether that caption is of this very picture, by this model with these settings."""
        if note.stamp.maker != maker:
            return False
        is_untouched = bool(note.version) and note.version == self.current_version()
        return is_untouched or note.stamp.picture == self.picture

    def without_content(self) -> Self:
        return replace(self, content=None)


@dataclass(frozen=True)
class Sources:
    """All that a command is about to read."""

    files: list[SourceImage]
    folders: list[Location]  # Those whose images are all taken.
    archives: Sequence[object]  # The shards, zip files and tables that hold other images.
    table: Location | None = None  # Where a person's words come from.
    root: Location | None = None  # Of the dataset, if that is above `folders`.

    @functools.cached_property
    def existing(self) -> ExistingCaptions:
        return ExistingCaptions([self.root] if self.root else self.folders, self.table)


class Outcome(enum.Enum):
    """What became of an image's caption in one output, as the line that counts such images."""

    WRITTEN = "Wrote the captions of {images} to {output}: {names}."
    CURRENT = "Skipped {images} already up to date in {output}: {names}."
    KEPT = "Kept a person's words for {images}, and wrote no model's to {output}: {names}."
    CONFLICT = (
        "Conflict: a person has written other words for {images}, so nothing went to {output}: "
        "{names}. --overwrite replaces people's words for every image that you deliver, and keeps "
        "a copy."
    )
    REJECTED = "Left the rejected captions of {images} out of {output}: {names}."
    REMOVED = "Removed the rejected captions of {images} from {output}: {names}."
    UNDROPPED = (
        "Kept rejected words of a person in {output} for {images}: {names}. --overwrite removes "
        "them, and keeps a copy."
    )
    FAILED = ""


class Report:
    def __init__(self) -> None:
        self.names: dict[Outcome, list[str]] = defaultdict(list)

    def add(self, outcome: Outcome, name: str) -> None:
        self.names[outcome].append(name)

    def fail(self, name: str, cause: str) -> None:
        say(f"Error: {name}: {cause}.")
        self.add(Outcome.FAILED, name)

    @contextlib.contextmanager
    def failing(self, *images: SourceImage, place: Location | None = None) -> Iterator[None]:
        """An error costs only these images, unless the disk is full or a store is down."""
        try:
            yield
        except (BadSample, RaycapError, OSError) as error:
            code = getattr(error.__cause__, "errno", None)
            is_remote = any(x and not x.is_local for x in (place, *(one.file for one in images)))
            if not isinstance(error, BadSample) and (
                is_remote or code in (errno.ENOSPC, errno.EDQUOT)
            ):
                raise
            cause = str(error).rstrip(".")
            if isinstance(error, OSError):
                cause = f"{place or error.filename} cannot be written: {error.strerror}"
            for image in images:
                self.fail(image.name, cause)


def listed(names: list[str], most: int = _MOST_NAMES) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


class Output(ABC):
    """`admit` and `wants` raise BadSample for what concerns only the one image."""

    name: str  # For the lines of Outcome.

    def __init__(self) -> None:
        self.report = Report()
        self.ledgers: dict[Location, Ledger] = {}  # Of the folders that it has written to.

    def check(self, sources: Sources) -> None:  # noqa: B027
        """Called first, to refuse sources that do not suit this output."""

    def admit(self, image: SourceImage) -> None:  # noqa: B027
        """Called once for each image, before the others."""

    @abstractmethod
    def wants(self, image: SourceImage, maker: str) -> bool:
        """False if the model need not run. `maker` stands for it and its settings."""

    @abstractmethod
    def write(self, image: SourceImage, rows: list[ReviewRow]) -> None:
        """Take the image's captions and rejections. They may wait for the next checkpoint."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Called between batches."""

    def close(self, is_complete: bool) -> None:
        self.checkpoint()

    def finish(self, is_complete: bool) -> None:
        """Called last, after Ctrl-C or an error too."""
        self.close(is_complete)
        for ledger in self.ledgers.values():
            ledger.close()

    def summarise(self) -> None:
        for outcome in Outcome:
            if outcome.value and (names := self.report.names[outcome]):
                # Each of these needs a decision, so none is left unnamed.
                is_open = outcome in (Outcome.CONFLICT, Outcome.UNDROPPED)
                shown = listed(names, len(names) if is_open else 3)
                images = counted(len(names), "image")
                say(outcome.value.format(images=images, output=self.name, names=shown))
        for ledger in self.ledgers.values():
            if ledger.replaced:
                say_replaced(ledger.replaced, ledger.log.file)


def say_replaced(count: int, log: Location) -> None:
    say(f"Replaced {counted(count, 'caption')} by a person. The old words are kept in {log}.")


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
