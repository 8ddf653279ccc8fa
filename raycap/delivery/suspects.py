"""An audit's findings as a review table, in which a person corrects or rejects each caption.

It holds the good captions too, so that the reviewed table can take the dataset's place in a run.
"""

from typing import Any

from raycap.data.findings import Finding
from raycap.data.readers.review import read_review
from raycap.data.readers.table import CaptionTable
from raycap.data.review import ReviewRow
from raycap.data.shards import ShardSet
from raycap.delivery.tables import write_review
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.storage import Location

_COLUMNS = "image", "caption", "approved", "rejected", "score", "reasons", "existing", "split"


class SuspectsTable:
    """Make it before the audit, which takes long, and which gives every image a split."""

    def __init__(self, file: Location, source: ShardSet | CaptionTable, group: str | None) -> None:
        records = [] if isinstance(source, ShardSet) else list(source.records.values())
        if not records or not all(isinstance(record.image, Location) for record in records):
            raise RaycapError(
                f"--out {file}: a table names image files, and these images are inside shards, an "
                "archive or a table. Unpack them, or train with --set audit.drop=0.05."
            )
        self._file, self._group = file, group
        self._stated = {x.entry.file_name: (x.image, x.entry.split) for x in records}
        self._refuse_if_reviewed()

    def write(self, findings: list[Finding]) -> None:
        self._refuse_if_reviewed()
        # A run would take a paragraph in the column `caption` for one more caption.
        listed = [x for x in findings if x.caption in (x.image.entry.captions or [x.caption])]
        write_review(self._file, [self._row(finding) for finding in listed])
        say(
            f"The table is {self._file}. Correct or reject its captions in a spreadsheet, or drop "
            "it with the images on the page of `raycap serve`."
        )
        if left_out := len(findings) - len(listed):
            say(f"It lacks the {left_out:,} paragraphs of images that also have captions.")

    def _row(self, finding: Finding) -> dict[str, Any]:
        entry, text = finding.image.entry, finding.caption
        image, split = self._stated[entry.file_name]
        score, reasons = round(finding.score, 4), "; ".join(finding.reasons)
        cells = image, text, "", "", score, reasons, text, split or ""
        row: dict[str, Any] = dict(zip(_COLUMNS, cells, strict=True))
        return ({**row, self._group: entry.fields[self._group]} | row) if self._group else row

    def _refuse_if_reviewed(self) -> None:
        try:
            is_free = not self._file.exists() or all(
                map(self._is_as_written, read_review(self._file))
            )
        except RaycapError:
            is_free = False
        if not is_free:
            raise RaycapError(
                f"--out {self._file}: exists, and is not an audit's table as it was written. "
                "Choose another name."
            )

    def _is_as_written(self, row: ReviewRow) -> bool:
        is_marked = row.approved or row.rejected or row.cells.keys() - {*_COLUMNS, self._group}
        return row.caption == row.existing and not is_marked
