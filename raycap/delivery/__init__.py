"""Put captions where they are used: in tables, sidecar files, and copies of the images.

`Delivery` holds all the outputs that a command was asked for, and ends by saying what each did.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Self

from raycap.data.review import LOST_LETTERS, ReviewRow, confidence_of
from raycap.data.samples import BadSample
from raycap.delivery.copies import Copies
from raycap.delivery.output import Line, Outcome, Output, Report, SourceImage, Sources, listed
from raycap.delivery.sidecars import Sidecars
from raycap.delivery.tables import CocoResults, Table, sheet_of
from raycap.errors import RaycapError
from raycap.progress import counted, say
from raycap.storage import Location


@dataclass(frozen=True)
class DeliveryOptions:
    out: str | None = None
    sidecar: str | None = None
    copy_to: str | None = None
    overwrite: bool = False
    min_confidence: float | None = None


class Delivery:
    """The constructor checks the options, so call it before any slow work."""

    def __init__(self, options: DeliveryOptions) -> None:
        self.outputs = [_results_file(options.out, options.overwrite)] if options.out else []
        if options.sidecar:
            self.outputs.append(Sidecars(options.sidecar, options.overwrite))
        if options.copy_to:
            self.outputs.append(Copies(Location.of(options.copy_to), options.overwrite))
        if options.min_confidence is not None and not self.outputs:
            raise RaycapError("--min-confidence needs --out, --sidecar or --copy-to.")
        self.resumes = not all(isinstance(output, CocoResults) for output in self.outputs)
        self.out = Location.of(options.out) if options.out else None
        self.report = Report()  # Of the images that failed before they reached an output.
        self._table = next((x for x in self.outputs if isinstance(x, Table)), None)
        self._minimum = options.min_confidence
        self._captions = self._unsure = 0
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._summarise)
            for output in self.outputs:
                stack.callback(output.finish, is_complete=error_type is None)

    def names(self, outcome: Outcome) -> list[str]:
        """The images that had this outcome anywhere."""
        reports = (self.report, *(output.report for output in self.outputs))
        return list({name: None for report in reports for name in report.names[outcome]})

    def check(self, sources: Sources) -> None:
        for output in self.outputs:
            output.check(sources)

    def admitting(self, image: SourceImage) -> list[Output]:
        """The outputs that can take this image at all. Call it once for each."""
        outputs = []
        for output in self.outputs:
            with output.report.failing(image):
                output.admit(image)
                outputs.append(output)
        return outputs

    def wanting(self, image: SourceImage, maker: str) -> list[Output]:
        """The outputs that need the model's caption. A table's row serves the others as it is."""
        outputs = self.admitting(image)
        wanting: list[Output] = []
        for output in outputs:
            with output.report.failing(image):
                if self._table in outputs and self._table not in (output, *wanting):
                    self._deliver_rows(output, image)
                elif output.wants(image, maker):
                    wanting.append(output)
        return wanting

    def _deliver_rows(self, output: Output, image: SourceImage) -> None:
        assert self._table
        rows = self._table.rows_of(image)
        if any(row.has_lost_letters for row in rows):
            raise BadSample(LOST_LETTERS)
        if self._minimum is not None:
            rated = ((x, confidence_of(x.cells, x.where) if x.is_models else None) for x in rows)
            rows = [
                x for x, rating in rated if x.rejected or rating is None or rating >= self._minimum
            ]
        if rows:
            output.write(image, rows)

    def write(self, outputs: list[Output], image: SourceImage, line: Line) -> None:
        if not self._is_confident(line):
            return
        row = ReviewRow.of(line, image.name)
        is_rejected = self._table in outputs and self._table and self._table.is_rejected(image, row)
        for output in outputs:
            output.write(image, [replace(row, rejected=bool(is_rejected) or row.rejected)])

    def checkpoint(self) -> None:
        for output in self.outputs:
            output.checkpoint()

    def _is_confident(self, line: Line) -> bool:
        if self._minimum is None:
            return True
        if not line["calibrated"] and not self._has_warned:
            self._has_warned = True
            say(
                "Warning: this model's confidence is not calibrated. It ranks captions, but choose "
                "--min-confidence by looking at some."
            )
        is_confident = bool(line["confidence"] >= self._minimum)
        self._captions += 1
        if not is_confident:
            self._unsure += 1
        return is_confident

    def _summarise(self) -> None:
        for output in self.outputs:
            output.summarise()
        if self._minimum is not None and self._captions:
            say(
                f"{self._unsure:,} of {self._captions:,} captions are below --min-confidence "
                f"{self._minimum:g}, and were not delivered."
            )
        if self.outputs and (failed := self.names(Outcome.FAILED)):
            say(f"Failed at {counted(len(failed), 'image')}: {listed(failed)}.")


def _results_file(out: str, overwrite: bool) -> Output:
    if (file := Location.of(out)).is_dir():
        raise RaycapError(f"--out {out}: is a folder. Name a .csv, .jsonl, .parquet or .json file.")
    kind = sheet_of(file)
    return Table(file, kind, overwrite) if kind else CocoResults(file)
