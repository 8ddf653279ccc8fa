"""A table of captions that grows as the work goes on, so that an interrupted run resumes.

Each save reads the file again and replaces it whole. So it is valid at any moment, also as Parquet
or on S3, and a correction that was saved in the meantime stays.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from raycap.data.samples import BadSample
from raycap.data.sources.formats.own_tables import COLUMNS
from raycap.delivery.output import Line, Output, SourceImage
from raycap.delivery.paths import is_below, real_name, resolved
from raycap.delivery.table_formats import TableFormat
from raycap.errors import RaycapError, first_line
from raycap.progress import say
from raycap.storage import Location

_WORK_PER_SAVE = 20  # So saving takes at most a twentieth of the time, however long the table.


class Table(Output):
    def __init__(self, file: Location, kind: TableFormat, overwrite: bool) -> None:
        self._file, self._format, self._replaces = file, kind, overwrite
        self._folder = resolved(file.parent)
        self._unsaved: list[Line] = []
        self._next_save, self._has_outsiders = 0.0, False
        self.kept = f"have a row in {file}"
        with self._understood():
            content = self._content()
            rows = kind.read(content) if content else []
            if not all(isinstance(row, dict) and row.keys() >= {*COLUMNS} for row in rows):
                raise ValueError(f"its columns are not {', '.join(COLUMNS)}")
        self._present = Counter(self._key(str(row["image"])) for row in rows)

    def wants(self, image: SourceImage) -> bool:
        name = self._name(image)
        if name.encode(errors="replace").decode() != name:
            raise BadSample("its name is not UTF-8, so a table cannot hold it. Rename it")
        # Counted, because images in different shards may share a name.
        self._present[key := self._key(name)] -= 1
        return self._present[key] < 0

    def write(self, image: SourceImage, line: Line) -> None:
        self._unsaved.append(line | {"image": (name := self._name(image))})
        if image.file and name == image.file.uri and not self._has_outsiders:
            self._has_outsiders = True
            say(f"Note: {self._file} is not above its images, so reading it back needs --images.")

    def checkpoint(self) -> None:
        if (start := time.monotonic()) >= self._next_save:
            self._save()
            self._next_save = start + _WORK_PER_SAVE * (time.monotonic() - start)

    def close(self, is_complete: bool) -> None:
        self._save()

    def _save(self) -> None:
        if not self._unsaved:
            return
        with self._understood():
            content = self._format.append(self._content(), self._unsaved)
        # Cleared first: after Ctrl-C in between, a row is captioned again rather than doubled.
        self._unsaved = []
        self._file.write_bytes(content)
        self._replaces = False

    def _content(self) -> bytes:
        return self._file.read_bytes() if not self._replaces and self._file.exists() else b""

    @contextlib.contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else first_line(error)
            raise RaycapError(
                f"--out {self._file}: exists, and is no table that raycap can add to: {cause}. "
                "Choose another name, or replace it with --overwrite."
            ) from error

    def _name(self, image: SourceImage) -> str:
        """Relative to the table if the image is below it, so that the two can move together."""
        if not (file := image.file):
            return image.name
        named = real_name(file)
        # A link to a file elsewhere is not below it: readers would refuse to follow it.
        inside = is_below(named, self._folder) and is_below(resolved(file), self._folder)
        return named.relative_to(self._folder) if inside else file.uri

    def _key(self, name: str) -> Location:
        is_whole = name.startswith("/") or "://" in name
        return real_name(Location(name) if is_whole else self._folder / name)
