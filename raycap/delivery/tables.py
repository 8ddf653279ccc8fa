"""`--out`: all captions in one CSV, JSON Lines, Parquet or COCO results file.

A table grows as the work goes on, so that an interrupted run resumes. Each save reads the file
again and replaces it whole. So it is valid at any moment, also as Parquet or on S3, and a
correction that was saved in the meantime stays.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from raycap.data.authors import AuthorRecord, Note, Stamp
from raycap.data.listing import is_below
from raycap.data.readers.review import Review
from raycap.data.readers.rows import Row
from raycap.data.readers.values import column_key
from raycap.data.review import ReviewRow
from raycap.data.samples import BadSample
from raycap.delivery.ledger import Ledger
from raycap.delivery.output import Outcome, Output, SourceImage, real_name, resolved
from raycap.delivery.sheets import SHEETS, Sheet
from raycap.errors import RaycapError, first_line
from raycap.plaintext import NotText
from raycap.progress import say
from raycap.storage import Location

# One of these tells raycap's table from a dataset of the user's.
_OWN_COLUMNS = {"confidence", "calibrated", "stamp", "draft", "existing"}
_WORK_PER_SAVE = 20  # So saving takes at most a twentieth of the time, however long the table.

# A row, and its cells in the sheet. One that was deleted has none.
_Placed = tuple[ReviewRow, Row | None]


def sheet_of(file: Location) -> type[Sheet] | None:
    return SHEETS.get(PurePosixPath(file.name).suffix.lower())


def name_in_table(file: Location, folder: Location) -> str:
    """Relative to the table's real folder if the image is below it, so that both can move."""
    named = real_name(file)
    # A link to a file elsewhere is not below it: readers would refuse to follow it.
    inside = is_below(named, folder) and is_below(resolved(file), folder)
    return named.relative_to(folder) if inside else file.uri


def write_review(file: Location, rows: list[Row]) -> None:
    """Write a new table for review. A row's `image` may be a Location."""
    if not (kind := sheet_of(file)):
        raise RaycapError(f"{file}: a table's name ends in {', '.join(SHEETS)}.")
    sheet, folder = kind(b"", file.uri), resolved(file.parent)
    sheet.names = list({name: None for row in rows for name in row})
    for row in rows:
        image = row["image"]
        sheet.rows.append({})
        name = name_in_table(image, folder) if isinstance(image, Location) else image
        sheet.fill(sheet.rows[-1], row | {"image": name})
    AuthorRecord.of_table(file).journal.clear()  # Of an earlier table of this name.
    resolved(file).write_bytes(sheet.dump())


class Table(Output):
    def __init__(self, file: Location, kind: type[Sheet], overwrite: bool) -> None:
        super().__init__()
        self.name = file.name
        self._file, self._kind, self._overwrite = file, kind, overwrite
        self._folder = resolved(file.parent)
        self._ledger = Ledger(file.parent, AuthorRecord.of_table(file))
        self._unsaved: list[tuple[SourceImage, ReviewRow]] = []
        self._admitted: set[Location] = set()
        self._next_save = 0.0
        self._has_warned = False
        self._content: bytes | None = None
        self._load()

    def _load(self) -> None:
        content = self._file.read_bytes() if self._file.exists() else b""
        if content == self._content:
            return
        self._content, self._is_foreign = content, False
        try:
            with self._as_user_error():
                self._sheet = self._kind(content, self._file.uri)
                self._check_columns()
        except RaycapError:
            if not self._overwrite:
                raise
            self._sheet, self._is_foreign = self._kind(b"", self._file.uri), True
        self._rows: dict[Location, list[_Placed]] = defaultdict(list)
        review = Review(self._ledger.record, self._sheet.names)
        for number, cells in enumerate(self._sheet.rows, 1):
            row = review.row(self._sheet.values(cells), f"{self._file}: row {number}")
            self._rows[self._key(row.image)].append((row, cells))
        for row in review.deleted() if self._sheet.names else ():
            self._rows.setdefault(self._key(row.image), [(row, None)])

    def _check_columns(self) -> None:
        keys = set(map(column_key, self._sheet.names))
        is_own = keys & _OWN_COLUMNS or self._ledger.record.latest
        if keys and not ({"image", "caption"} <= keys and is_own):
            raise ValueError("it lacks the columns image, caption and stamp")

    def admit(self, image: SourceImage) -> None:
        name = self._name(image)
        if name.encode(errors="replace").decode() != name:
            raise BadSample("its name is not UTF-8, so a table cannot hold it. Rename it")
        if (key := self._key(name)) in self._admitted:
            raise BadSample(f"another image has the row {name} of {self._file}")
        self._admitted.add(key)

    def rows_of(self, image: SourceImage) -> list[ReviewRow]:
        return [row for row, _ in self._rows.get(self._key(self._name(image)), ())]

    def wants(self, image: SourceImage, maker: str) -> bool:
        if self._overwrite:
            return True
        rows = self.rows_of(image)
        if any(row.is_persons or row.existing for row in rows):
            self.report.add(Outcome.KEPT, image.name)
            return False
        notes = self._ledger.record.notes(self._name(image)) if self._sheet.names else {}
        made = [(note, True) for note in notes.values() if note.author == "rejected"]
        for row in rows:
            if row.stamp and not row.has_lost_letters:
                noted = notes.get(row.stamp.texts[0])
                is_noted = noted and noted.stamp == row.stamp
                made.append((noted if noted and is_noted else _note(row), row.rejected))
        for note, is_rejected in made:
            if image.gave(note, maker):
                self.report.add(Outcome.REJECTED if is_rejected else Outcome.CURRENT, image.name)
                return False
        return True

    def is_rejected(self, image: SourceImage, row: ReviewRow) -> bool:
        """Whether a person has rejected these words for the image, in this table."""
        assert row.stamp
        if any(
            x.rejected and x.stamp and x.stamp.matches(row.caption) for x in self.rows_of(image)
        ):
            return True
        record = self._ledger.record
        return bool(self._sheet.names) and record.is_rejected(self._name(image), row.stamp)

    def write(self, image: SourceImage, rows: list[ReviewRow]) -> None:
        name = self._name(image)
        self._unsaved.append((image.without_content(), replace(rows[0], image=name)))
        if image.file and name == image.file.uri and not self._has_warned:
            self._has_warned = True
            say(f"Note: {self._file} is not above its images, so reading it back needs --images.")

    def checkpoint(self) -> None:
        if (start := time.monotonic()) >= self._next_save and self._unsaved:
            self._save()
            self._next_save = start + _WORK_PER_SAVE * (time.monotonic() - start)

    def close(self, is_complete: bool) -> None:
        if self._unsaved or self._unnoted():
            self._save()

    def _save(self) -> None:
        # Cleared first: after Ctrl-C in between, a row is captioned again rather than doubled.
        unsaved, self._unsaved = self._unsaved, []
        ledger = self.ledgers[self._file.parent] = self._ledger
        with ledger.held():
            self._load()
            if not self._sheet.names:  # The table begins anew, and so does its record.
                ledger.record.journal.clear()
                ledger.record.refresh()
            notes, outcomes = self._unnoted(), []
            replaced: list[tuple[str, str]] = []
            self._content = None  # The sheet is about to differ from the file.
            for image, row in unsaved:
                outcomes.append((self._put(image, row, notes, replaced), image.name))
            ledger.enter(notes, replaced)
            if any(outcome is Outcome.WRITTEN for outcome, _ in outcomes):
                self._set_aside_foreign()
                with self._as_user_error():
                    content = self._sheet.dump()
                resolved(self._file).write_bytes(content)
                self._content, self._is_foreign = content, False
                self._sheet.names = self._sheet.names or list(self._sheet.rows[0])
            ledger.enter([replace(note, is_saved=True) for note in notes], [])
        for outcome, name in outcomes:
            self.report.add(outcome, name)

    def _put(
        self, image: SourceImage, new: ReviewRow, notes: list[Note], replaced: list[tuple[str, str]]
    ) -> Outcome:
        """Put a model's caption into the sheet. Add to what must be written down before that."""
        assert new.stamp
        placed = self._rows[self._key(new.image)]
        persons = [row for row, _ in placed if row.is_persons or row.existing]
        if persons and not self._overwrite:
            return Outcome.KEPT
        note = replace(_note(new), version=image.version)
        if self.is_rejected(image, new):
            notes.append(replace(note, author="rejected", is_saved=True))
            return Outcome.REJECTED
        old = [row for row, _ in placed]
        notes += [
            replace(_note(x), author="rejected", is_saved=True)
            for x in old
            if x.rejected and x.stamp
        ]
        is_saved = any(row.stamp and row.stamp.matches(new.caption) for row in old)
        notes.append(replace(note, is_saved=is_saved))
        texts = dict.fromkeys(
            text for row in persons for text in (row.caption, row.existing) if text
        )
        replaced += [(f"{self._file.name}: {new.image}", text) for text in texts]
        present = [cells for _, cells in placed if cells is not None]
        if others := present[1:]:
            self._sheet.rows = [x for x in self._sheet.rows if not any(x is y for y in others)]
        first = present[0] if present else {}
        if not present:
            self._sheet.rows.append(first)
        values = dict.fromkeys(("approved", "rejected", "existing", "draft", "n_best")) | new.cells
        if any(row.has_own_keywords for row in old):
            del values["keywords"]
        self._sheet.fill(first, values | {"image": new.image})
        placed[:] = [(new, first)]
        return Outcome.WRITTEN

    def _unnoted(self) -> list[Note]:
        """For rows that the record lacks, as in a copied table: their deletion is then seen."""
        notes = []
        for row, cells in itertools.chain.from_iterable(self._rows.values()):
            if cells is not None and row.image and (row.stamp or row.caption):
                note = _note(row)
                known = self._ledger.record.notes(row.image).get(note.stamp.texts[0])
                if not (known and known.is_saved):
                    notes.append(replace(known or note, is_saved=True))
        return notes

    def _set_aside_foreign(self) -> None:
        if self._is_foreign:
            names = (Location(f"{self._file}.replaced-{number}") for number in itertools.count(1))
            self._file.copy_to(kept := next(name for name in names if not name.exists()))
            say(f"{self._file} was no table of raycap's. It is kept as {kept}.")

    @contextlib.contextmanager
    def _as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError, NotText) as error:
            cause = first_line(error).removeprefix(f"{self._file}: ").partition(". Save it")[0]
            raise RaycapError(
                f"--out {self._file}: exists, and is no table that raycap can add to: {cause}. "
                "Mend it and save it as UTF-8, or choose another name."
            ) from error

    def _name(self, image: SourceImage) -> str:
        return name_in_table(image.file, self._folder) if image.file else image.name

    def _key(self, name: str) -> Location:
        is_whole = name.startswith("/") or "://" in name
        return real_name(Location(name) if is_whole else self._folder / name)


def _note(row: ReviewRow) -> Note:
    if row.stamp:
        return Note(row.image, "model", row.stamp)
    return Note(row.image, "person", Stamp.of(row.caption))


class CocoResults(Output):
    """A COCO results file is there to be scored, so it is written whole or not at all."""

    def __init__(self, file: Location) -> None:
        super().__init__()
        self.name = file.name
        self._file = file
        self._rows: list[tuple[SourceImage, ReviewRow]] = []
        self._earlier()

    def _earlier(self) -> list[Row]:
        if not (self._file.exists() and self._file.info().size):
            return []
        with contextlib.suppress(RaycapError, AttributeError, TypeError):
            if all(row.keys() == {"image_id", "caption"} for row in self._file.read_json()):
                return list(self._file.read_json())
        # `--out *.jpg` would otherwise write over a photo, so --overwrite does not lift this.
        raise RaycapError(
            f"--out {self._file}: exists and is no results file. Choose another name."
        )

    def wants(self, image: SourceImage, maker: str) -> bool:
        return True

    def checkpoint(self) -> None:
        """Part of the results would give a wrong score."""

    def write(self, image: SourceImage, rows: list[ReviewRow]) -> None:
        self._rows.append(
            (image.without_content(), replace(rows[0], image=str(image.image_id), cells={}))
        )

    def close(self, is_complete: bool) -> None:
        if not (is_complete and self._rows):
            return
        ledger = Ledger(self._file.parent, AuthorRecord.of_table(self._file))
        self.ledgers[self._file.parent] = ledger
        with ledger.held():
            earlier = ((str(row["image_id"]), str(row["caption"])) for row in self._earlier())
            edited = [
                (f"{self._file.name}: {image}", text)
                for image, text in earlier
                if not ledger.record.find(image, text)
            ]
            ledger.enter((_note(row) for _, row in self._rows), edited)
            results = [{"image_id": x.image_id, "caption": row.caption} for x, row in self._rows]
            resolved(self._file).write_json(results)
        for image, _ in self._rows:
            self.report.add(Outcome.WRITTEN, image.name)
