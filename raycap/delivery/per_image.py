"""What sidecars and copies share: a file for each image, which holds its caption.

`rules.py` decides what a file is to hold. Files are written a batch at a time, so that their
folder's record is added to once for all of them.
"""

import functools
import posixpath
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace

from raycap.data import xmp
from raycap.data.authors import Existing, Note, Stamp
from raycap.data.readers.existing import ExistingCaptions
from raycap.data.review import ReviewRow
from raycap.data.samples import BadSample
from raycap.delivery.ledger import Ledger
from raycap.delivery.output import Outcome, Output, SourceImage, Sources
from raycap.delivery.rules import Decision, Situation, decide, says
from raycap.storage import Location, fingerprint
from raycap.text.parsers import keywords, load_parser
from raycap.text.tokens import normalise

_parser = functools.cache(functools.partial(load_parser, "chunker"))
_Batch = list[tuple[SourceImage, list[ReviewRow]]]
_BATCH_SIZE = 32


@dataclass(frozen=True)
class _Change:
    image: SourceImage
    target: Location
    version: object  # Of the target, when it was read.
    content: bytes | None  # None leaves the file alone, and empty bytes remove it.
    outcome: Outcome
    notes: tuple[Note, ...]
    replaced: list[str]  # A person's words that are in the file no more.


class PerImage(Output):
    _holds_several = False

    def __init__(self, overwrite: bool) -> None:
        super().__init__()
        self._overwrite = overwrite
        self._existing = ExistingCaptions([])
        self._table: Location | None = None
        self._pending: _Batch = []

    @abstractmethod
    def _holder(self, image: SourceImage) -> Location:
        """The image under whose name, and in whose folder, the caption is recorded."""

    @abstractmethod
    def _target(self, image: SourceImage, rows: list[ReviewRow]) -> Location: ...

    @abstractmethod
    def _there(self, image: SourceImage, target: Location) -> list[Existing]: ...

    @abstractmethod
    def _content(
        self, image: SourceImage, target: Location, at: Situation, decision: Decision
    ) -> tuple[bytes | None, list[str]]:
        """The file as `_Change` has it, and the keywords in it that are raycap's."""

    def check(self, sources: Sources) -> None:
        self._existing, self._table = sources.existing, sources.table

    def wants(self, image: SourceImage, maker: str) -> bool:
        if self._overwrite:
            return True
        holder = self._holder(image)
        record = self._existing.authors.record(holder.parent)
        there = self._there(image, self._target(image, []))
        note = there[0].note if len(there) == 1 and not self._is_missing(image) else None
        if note and note.author == "model" and image.gave(note, maker):
            self.report.add(Outcome.CURRENT, image.name)
            return False
        if not all(one.is_models for one in (*there, *self._elsewhere(image))):
            self._keep(image)
            return False
        rejected = (x for x in record.notes(holder.name).values() if x.author == "rejected")
        if note := next((x for x in rejected if image.gave(x, maker)), None):
            # A kill may have come between recording the rejection and removing the caption.
            self.write(image, [ReviewRow(image.name, "", note.stamp, rejected=True)])
        return not note

    def _is_missing(self, image: SourceImage) -> bool:
        """Whether `_there` gives what the file would begin with, as it is yet to be made."""
        return False

    def _keep(self, image: SourceImage) -> None:
        self.report.add(Outcome.KEPT, image.name)

    def write(self, image: SourceImage, rows: list[ReviewRow]) -> None:
        self._pending.append((image, rows))
        if len(self._pending) >= _BATCH_SIZE:
            self.checkpoint()

    def checkpoint(self) -> None:
        batches: dict[Location, _Batch] = defaultdict(list)
        for image, rows in self._pending:
            batches[self._holder(image).parent].append((image, rows))
        self._pending = []
        for folder, batch in batches.items():
            with self.report.failing(*(image for image, _ in batch), place=folder):
                self._write_batch(folder, batch)

    def _write_batch(self, folder: Location, batch: _Batch) -> None:
        ledger = self.ledgers.get(folder) or Ledger(folder, self._existing.authors.record(folder))
        with ledger.held():
            self.ledgers[folder], changes = ledger, []
            for image, rows in batch:
                with self.report.failing(image, place=folder):
                    changes.append(self._change(image, rows))
            replaced = [(one.target.name, text) for one in changes for text in one.replaced]
            ledger.enter((note for one in changes for note in one.notes), replaced)
            for change in changes:
                with self.report.failing(change.image, place=change.target):
                    _apply(change)
                    self.report.add(change.outcome, change.image.name)

    def _change(self, image: SourceImage, rows: list[ReviewRow]) -> _Change:
        holder, target = self._holder(image), self._target(image, rows)
        version, there = target.stamp(), self._there(image, target)
        at = Situation(
            image=holder.name,
            there=there,
            elsewhere=[one for one in self._elsewhere(image) if one not in there],
            record=self._existing.authors.record(holder.parent),
            origin=functools.partial(self._origin, holder),
            overwrite=self._overwrite,
            holds_several=self._holds_several,
        )
        decision = decide(rows, at)
        content, added = self._content(image, target, at, decision)
        notes = tuple(self._completed(x, image, decision, added, at) for x in decision.notes)
        gone = [one.text for one in there if not one.is_models and one.text not in decision.texts]
        if decision.row and decision.row.is_models:  # The same words will be a person's no more.
            gone += {one.text for one in at.people if says(one, decision.row.caption)} - {*gone}
        outcome = decision.outcome
        if outcome is Outcome.CURRENT and (content or gone):
            outcome = Outcome.WRITTEN
        return _Change(image, target, version, content, outcome, notes, gone)

    def _completed(
        self, note: Note, image: SourceImage, decision: Decision, added: list[str], at: Situation
    ) -> Note:
        if note.author == "rejected" or self._holds_several:  # Its keywords are another file's.
            added = list(at.record.notes(note.image).get(note.stamp.texts[0], note).keywords)
        if decision.row and note.author == "model":
            note = replace(note, stamp=_carried(decision.row), version=image.version)
        return replace(note, keywords=tuple(added))

    def _elsewhere(self, image: SourceImage) -> list[Existing]:
        return self._existing.of(image.file, image.content) if image.file else []

    def _origin(self, holder: Location, row: ReviewRow) -> str:
        """Relative, so that the table and the images can move together."""
        table = self._table and posixpath.relpath(self._table.uri, holder.parent.uri)
        return fingerprint(table, row.stamp and row.stamp.texts[0])


def _apply(change: _Change) -> None:
    if change.content is None:
        return
    if change.target.stamp() != change.version:
        raise BadSample(f"{change.target.name} was changed in the meantime, and is kept")
    if change.content:
        change.target.write_bytes(change.content)
    elif change.target.is_file():
        change.target.remove()


def _carried(row: ReviewRow) -> Stamp:
    """A model's stamp, which matches its caption as an alt text too."""
    assert row.stamp
    return row.stamp.also(xmp.alt_text(row.caption))


def xmp_edit(at: Situation, decision: Decision) -> xmp.XmpEdit | None:
    """None if the XMP is to stay as it is."""
    row, before = decision.row, [one.text for one in at.there]
    outdated = [word for one in at.there if one.note for word in one.note.keywords]
    is_ours = outdated or any(one.is_models for one in at.there)
    may_need_more = row and (is_ours or row.is_models or row.has_own_keywords)  # Stamp or keywords.
    if decision.texts == before and not may_need_more:
        return None
    kept = [text for text in before[1:] if text in decision.texts]
    caption = next((text for text in decision.texts if text not in kept), "")
    if row and not caption:
        caption = row.caption
    stamp = str(_carried(row)) if row and row.is_models else ""
    return xmp.XmpEdit(caption, _keywords(row) if row else [], outdated, kept, stamp)


def _keywords(row: ReviewRow) -> list[str]:
    """The row's own, unless they are a model's and its caption has been corrected."""
    is_stale = False
    if row.stamp and row.stamp.keywords:
        is_stale = not (row.is_unedited or row.has_own_keywords)
    elif row.stamp or "calibrated" in row.cells:  # Then only the words can tell.
        known = set(normalise(row.caption))
        is_stale = not all(known.issuperset(normalise(word)) for word in row.keywords)
    if row.keywords and not is_stale:
        return row.keywords
    return keywords(*_parser().parse([row.caption]))


def added_keywords(before: xmp.XmpFields, after: xmp.XmpFields, edit: xmp.XmpEdit) -> list[str]:
    return [word for word in after.keywords if word in edit.outdated or word not in before.keywords]


def are_alike(one: xmp.XmpFields, other: xmp.XmpFields) -> bool:
    """Programs sort keywords as they please."""
    return {*one.keywords} == {*other.keywords} and one._replace(keywords=other.keywords) == other
