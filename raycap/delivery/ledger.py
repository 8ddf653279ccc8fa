"""What raycap writes down in a folder before it changes a caption there.

The order is fixed: a person's words that are to go, then who wrote the new ones, then the caption.
So a kill between two writes loses no words, and leaves no caption of a model unmarked.
"""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator

from raycap.data.authors import RECORD_FOLDER, AuthorRecord, Note
from raycap.storage import Location
from raycap.storage.journal import Journal
from raycap.storage.lock import locked

# Not .txt, which readers and other trainers would take for a caption.
REPLACED_FILE = "replaced-captions.log"


class Ledger:
    def __init__(self, folder: Location, record: AuthorRecord) -> None:
        self.record = record
        self.replaced = 0
        self._lock = folder / RECORD_FOLDER / "lock"
        self.log = Journal(folder / REPLACED_FILE, folder / RECORD_FOLDER)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Other commands wait, so what is read in the block is still there when it is replaced."""
        with locked(self._lock, on_loss=lambda: None, on_wait=lambda: None):
            self.record.refresh()
            yield

    def enter(self, notes: Iterable[Note], replaced: list[tuple[str, str]]) -> None:
        """`replaced` has the words of people that are about to go, each after its file's name."""
        if replaced:
            now = time.strftime("%Y-%m-%d %H:%M")
            lines = "".join(f"{now}\t{_one_line(x)}\t{_one_line(text)}\n" for x, text in replaced)
            self.log.refresh()
            self.log.append(lines.encode(errors="backslashreplace"))
            self.replaced += len(replaced)
        self.record.add(notes)

    def close(self) -> None:
        """Join the steps of both files, those of a command that was killed too."""
        with self.held():
            self.log.refresh()
            self.log.compact()
            self.record.journal.compact()


def _one_line(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if "\n" in text or "\r" in text else text
