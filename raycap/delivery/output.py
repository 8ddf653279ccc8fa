"""What every kind of output is given, and what it does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
                raise  # The store's trouble, which says nothing about the image.
            raise BadSample(str(error).removeprefix(f"{self.file}: ").rstrip(".")) from error


@dataclass(frozen=True)
class Sources:
    """All that a command is about to read."""

    files: list[SourceImage]
    folders: list[Location]  # Those whose images are all taken.
    archives: Sequence[object]  # The shards, zip files and tables that hold other images.


class Output(ABC):
    """`wants` and `write` raise BadSample for what concerns only the one image."""

    kept: str  # Ends the sentence that counts the skipped images.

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
