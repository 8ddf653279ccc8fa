"""What becomes of a sidecar's or a copy's captions when new ones, or a rejection, are delivered.

A model's caption gives way to anything. A person's words give way only to a correction of those
very words, or to --overwrite. Nothing here reads or writes a file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from raycap.data.authors import AuthorRecord, Existing, Note, Stamp, text_digest
from raycap.data.cleaning import clean_text
from raycap.data.review import ReviewRow
from raycap.delivery.output import Outcome


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    texts: list[str]  # What the file is to hold.
    row: ReviewRow | None = None  # The first of those that are delivered.
    notes: tuple[Note, ...] = ()  # To be recorded before the file is written.


@dataclass(frozen=True)
class Situation:
    image: str  # Its name in the record.
    there: list[Existing]  # In the file that is to be written.
    elsewhere: list[Existing]  # In the image's other places, the preferred first.
    record: AuthorRecord
    origin: Callable[[ReviewRow], str]
    overwrite: bool
    holds_several: bool  # A text file does, and XMP has one description.

    @property
    def people(self) -> list[Existing]:
        return [one for one in (*self.there, *self.elsewhere) if not one.is_models]

    def find(self, text: str) -> Existing | None:
        return next((one for one in (*self.there, *self.elsewhere) if says(one, text)), None)


def says(existing: Existing, text: str) -> bool:
    """Whether `text` is that caption, as a reader cleans it or a spreadsheet saves it."""
    return Stamp.of(existing.text).also(clean_text(existing.text)).matches(text)


def is_known_to(existing: Existing, row: ReviewRow, origin: str) -> bool:
    """Whether the row repeats or corrects those words, or has delivered them before."""
    is_from_row = bool(existing.note and existing.note.origin == origin)
    return is_from_row or says(existing, row.caption) or says(existing, row.existing)


def decide(rows: list[ReviewRow], at: Situation) -> Decision:
    rows = [_with_known_author(row, at) for row in rows]
    rejections = _rejections(rows, at)
    offered = [row for row in rows if row.caption and not row.rejected]
    if persons := [row for row in offered if row.is_persons]:
        decision = _persons(persons, rows, at)
    elif drafts := [row for row in offered if not _is_rejected(row.caption, at, rejections)]:
        decision = _models(drafts[0], at)
    else:
        decision = _nothing(rows, at, rejections)
    if decision.outcome is Outcome.WRITTEN and decision.texts == [one.text for one in at.there]:
        decision = replace(decision, outcome=Outcome.CURRENT)
    return replace(decision, notes=(*rejections, *decision.notes))


def _with_known_author(row: ReviewRow, at: Situation) -> ReviewRow:
    """Delivering is no approval, even from a table that does not say who wrote its captions."""
    if row.stamp or row.approved or row.existing:
        return row
    found = at.find(row.caption)
    note = found.note if found else at.record.find(at.image, row.caption)
    return replace(row, stamp=note.stamp) if note and note.author != "person" else row


def _rejections(rows: list[ReviewRow], at: Situation) -> list[Note]:
    """A new rejection is also of whatever a model has written for the image so far."""
    stamps = [row.stamp for row in rows if row.rejected and row.stamp]
    stamps = [x for x in stamps if not any(x.matches(one.text) for one in at.people)]
    notes = [
        Note(at.image, "rejected", x) for x in stamps if not at.record.is_rejected(at.image, x)
    ]
    if notes and all(row.rejected for row in rows):
        known = (one.note for one in (*at.there, *at.elsewhere) if one.is_models and one.note)
        notes += [replace(note, image=at.image, author="rejected") for note in known]
    return notes


def _is_rejected(text: str, at: Situation, new: list[Note]) -> bool:
    return at.record.is_rejected(at.image, Stamp.of(text)) or any(
        x.stamp.matches(text) for x in new
    )


def _models(row: ReviewRow, at: Situation) -> Decision:
    assert row.stamp
    if at.people and not at.overwrite:
        return Decision(Outcome.KEPT, [one.text for one in at.there])
    same = next((one.text for one in at.there if says(one, row.caption)), row.caption)
    return Decision(Outcome.WRITTEN, [same], row, (Note(at.image, "model", row.stamp),))


def _persons(offered: list[ReviewRow], rows: list[ReviewRow], at: Situation) -> Decision:
    def is_known(one: Existing, among: list[ReviewRow]) -> bool:
        return any(is_known_to(one, row, at.origin(row)) for row in among)

    def stays(one: Existing) -> bool:
        if any(says(one, row.caption) for row in offered):
            return True
        is_dropped = any(says(one, text) for row in rows for text in row.dropped)
        return not (one.is_models or at.overwrite) and (is_dropped or not is_known(one, offered))

    if not at.holds_several:
        related = (row for row in offered if any(is_known(one, [row]) for one in at.there[:1]))
        offered = [next(related, offered[0])]
    new = [row.caption for row in offered if not any(says(one, row.caption) for one in at.there)]
    if new and not at.overwrite and (people := at.people):
        first = [one for one in people if one.file == people[0].file]
        if first[0] in at.there:
            is_correction = not all(map(stays, first if at.holds_several else first[:1]))
        else:
            is_correction = any(is_known(one, rows) for one in first)
        if not is_correction:
            return Decision(Outcome.CONFLICT, [one.text for one in at.there])
    texts = []
    for one in at.there:  # A correction takes the place of what it corrects.
        if stays(one):
            texts.append(one.text)
        elif new:
            texts.append(new.pop(0))
    notes = (Note(at.image, "person", Stamp.of(x.caption), origin=at.origin(x)) for x in offered)
    outcome = Outcome.UNDROPPED if _holds_dropped(texts, rows) else Outcome.WRITTEN
    return Decision(outcome, texts + new, offered[0], tuple(notes))


def _nothing(rows: list[ReviewRow], at: Situation, rejections: list[Note]) -> Decision:
    def goes(one: Existing) -> bool:
        if one.is_models:
            return _is_rejected(one.text, at, rejections)
        return at.overwrite and any(says(one, text) for row in rows for text in row.dropped)

    texts = [one.text for one in at.there if not goes(one)]
    if len(texts) < len(at.there):
        return Decision(Outcome.REMOVED, texts)
    return Decision(Outcome.UNDROPPED if _holds_dropped(texts, rows) else Outcome.REJECTED, texts)


def _holds_dropped(texts: list[str], rows: list[ReviewRow]) -> bool:
    dropped = {text_digest(text) for row in rows for text in row.dropped}
    dropped -= {text_digest(row.persons_text) for row in rows}
    return any(
        text_digest(clean_text(text)) in dropped or text_digest(text) in dropped for text in texts
    )
