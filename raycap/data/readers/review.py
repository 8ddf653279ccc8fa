"""Read a review table, with what its record knows: dropped stamps, and deleted rows."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

from raycap.data.authors import AuthorRecord, Stamp, spellings, text_digest
from raycap.data.readers.delimited import escape_formula, unescape_formula
from raycap.data.readers.formats import read_rows
from raycap.data.readers.rows import Row, Rows, TableOptions
from raycap.data.readers.values import column_key
from raycap.data.review import ReviewRow, cell_of, is_review
from raycap.data.samples import BadSample
from raycap.errors import RaycapError
from raycap.storage import Location

_AUTHORSHIP = frozenset({"stamp", "draft", "existing"})


class Review:
    """Turns the rows of one table into ReviewRows."""

    def __init__(self, record: AuthorRecord, columns: Collection[str]) -> None:
        self.record = record
        # It may have been saved under a new name, by somebody who saw no use in the stamps.
        has_lost_stamps = is_review(columns) and _AUTHORSHIP.isdisjoint(map(column_key, columns))
        self._others = record.of_other_tables() if has_lost_stamps else []
        self._folder = record.journal.file.parent.parent
        self._record_of = functools.cache(AuthorRecord.of_folder)
        self._seen: set[str] = set()
        self._stamps: set[tuple[str, Stamp | None]] = set()
        # A code page spoils names as it does captions.
        self._names = {
            (spelling, stamp): name
            for name, note in record.latest.items()
            for spelling in {*spellings(name), escape_formula(name)} - {name}
            for stamp in (note.stamp, None)
        }

    @classmethod
    def of(cls, rows: Rows) -> "Review | None":
        """None if the table is none of raycap's."""
        sample = rows.sample()
        names = rows.header or [name for row in sample for name in row]
        keys = set(map(column_key, names))
        if "caption" not in keys or not keys & {"image", "image_id"}:
            return None
        record = AuthorRecord.of_table(rows.file)
        has_stamps = any(Stamp.parse(cell_of(row, "stamp")) for row in sample)
        return cls(record, names) if is_review(names) or has_stamps or record.latest else None

    def row(self, cells: Row, where: str) -> ReviewRow:
        row = ReviewRow.of(cells, where)
        name = row.image or str(cells.get("image_id", ""))  # As COCO results have it.
        if name not in self.record.latest:
            name = self._names.get((name, row.stamp)) or self._names.get((name, None), name)
        self._seen.add(name)
        if row.existing:
            row = self._without_delivered_draft(row, name)
        if not (row.stamp and row.stamp.maker and row.is_unedited):
            row = self._with_noted_stamp(row, name)
        self._stamps.add((name.rpartition("/")[2], row.stamp))
        return replace(
            row, image=name, rejected=row.rejected or bool(row.stamp and not row.caption)
        )

    def _without_delivered_draft(self, row: ReviewRow, name: str) -> ReviewRow:
        """The page takes a model's .txt file for a person's if it comes without its record."""
        if {"", ".", ".."} & {*name.split("/")}:  # No table makes raycap look outside its folder.
            return row
        image = self._folder / name
        note = self._record_of(image.parent).find(image.name, row.existing)
        if not note or note.author == "person":
            return row
        is_shown = text_digest(row.caption) == text_digest(row.existing)
        return replace(row, existing="", stamp=note.stamp if is_shown else row.stamp or note.stamp)

    def _with_noted_stamp(self, row: ReviewRow, name: str) -> ReviewRow:
        """Without its other columns, a CSV file's reader leaves the apostrophes before formulas."""
        for text in (row.caption, unescape_formula(row.caption)):
            for record in (self.record, *self._others):
                if (note := record.find(name, text)) and note.author != "person":
                    return replace(row, caption=text, stamp=note.stamp)
        note = self.record.latest.get(name)
        return (
            replace(row, stamp=note.stamp)
            if note and note.author != "person" and not row.stamp
            else row
        )

    def is_moved(self, deleted: ReviewRow) -> bool:
        """Whether the row is still there, with another folder in its image's name."""
        return (deleted.image.rpartition("/")[2], deleted.stamp) in self._stamps

    def deleted(self) -> Iterator[ReviewRow]:
        """A rejection for each row that is gone. Call it after the last row."""
        for name in self.record.latest:
            saved = [note for note in self.record.notes(name).values() if note.is_saved]
            if saved and name not in self._seen:
                latest = self.record.latest[name]
                stamp = (latest if latest.is_saved else saved[-1]).stamp
                yield ReviewRow(name, "", stamp, rejected=True, where=f"the deleted row of {name}")


def read_review(file: Location) -> list[ReviewRow]:
    """All rows of a table of images and captions, the rejected and the deleted ones too."""
    rows = read_rows(file, TableOptions())
    names = rows.header or [name for row in rows.sample() for name in row]
    if not {"image", "caption"} <= set(map(column_key, names)):
        raise RaycapError(f"{file}: needs the columns image and caption.")
    review, found = Review(AuthorRecord.of_table(file), names), []
    for where, cells in rows:
        if isinstance(cells, BadSample):
            raise RaycapError(f"{where}: {cells}.")
        found.append(review.row(cells, where))
    return [*found, *(row for row in review.deleted() if not review.is_moved(row))]
