"""What every kind of output is given, and what it does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from raycap.storage import Location

Line = dict[str, Any]  # As `raycap caption --json` prints it.


@dataclass(frozen=True)
class SourceImage:
    name: str  # As it is printed.
    image_id: int | str
    relative: str  # Its path below the folder that the user named.
    file: Location | None = None  # None inside a shard, a zip file or a table.


class Output(ABC):
    """`wants` and `write` raise BadSample for what concerns only the one image."""

    kept: str  # Ends the sentence that counts the skipped images.

    @abstractmethod
    def wants(self, image: SourceImage) -> bool:
        """False if the image has its caption here already. Asked once, before the model runs."""

    @abstractmethod
    def write(self, image: SourceImage, content: bytes, line: Line) -> None: ...

    def checkpoint(self) -> None:  # noqa: B027
        """Called between batches."""

    def close(self, is_complete: bool) -> None:  # noqa: B027
        """Called last, after Ctrl-C or an error too."""
