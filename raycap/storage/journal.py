"""A file that grows in small steps, on any store, without being written anew at each.

Object stores cannot append. So each step is a file of its own, named after the offset at which it
belongs, and `compact` joins them. A reader finds them without a listing, and a kill at any moment
neither loses nor repeats a step.
"""

import contextlib

from raycap.errors import RaycapError
from raycap.storage.location import Location


class Journal:
    """Writers must hold a lock that they share. Readers need none."""

    def __init__(self, file: Location, folder: Location | None = None) -> None:
        """`folder` takes the steps, if they should not lie beside the file."""
        self.file = file
        self.content = bytearray()
        self._folder = folder or file.parent
        self._steps: list[Location] = []
        self._version: object = None

    def refresh(self) -> int:
        """Read what others have added. Return the offset from which `content` is new."""
        start = len(self.content)
        while True:
            if (version := self.file.stamp()) != self._version:
                self.content = bytearray(self.file.read_bytes() if version[0] else b"")
                self._version, self._steps, start = version, [], 0
            try:
                while (step := self._next_step()).info().size:
                    self.content += step.read_bytes()
                    self._steps.append(step)
            except RaycapError:
                if self.file.stamp() == version:
                    raise
            if self.file.stamp() == version:  # Otherwise a writer has just joined the steps.
                return start

    def append(self, lines: bytes) -> None:
        """Call `refresh` first, under the same lock."""
        if not lines:
            return
        if self.content and not self.content.endswith(b"\n"):
            lines = b"\n" + lines
        (step := self._next_step()).write_bytes(lines)
        self.content += lines
        self._steps.append(step)

    def compact(self) -> None:
        """Call `refresh` first, under the same lock."""
        if not self._steps:
            return
        self.file.write_bytes(bytes(self.content))
        self._version = self.file.stamp()
        while self._steps:
            with contextlib.suppress(FileNotFoundError):
                self._steps.pop().remove()

    def clear(self) -> None:
        self.refresh()
        for file in (*self._steps[::-1], self.file):
            file.remove()
        self.content, self._steps, self._version = bytearray(), [], None

    def _next_step(self) -> Location:
        return self._folder / f"{self.file.name}.{len(self.content)}"
