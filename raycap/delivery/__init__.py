"""Put captions where they are used: in tables, sidecar files, and copies of the images.

`Delivery` holds all the outputs that a command was asked for, and counts what each one skipped.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from raycap.data.samples import BadSample, Problem
from raycap.delivery.output import Line, Output, SourceImage, Sources
from raycap.delivery.per_image import Copies, Sidecars
from raycap.delivery.tables import FORMATS, CocoResults, Table
from raycap.errors import RaycapError
from raycap.progress import say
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
        self.delivered = 0
        self.has_keywords = options.sidecar == "xmp" or bool(options.copy_to)
        self.resumes = not all(isinstance(output, CocoResults) for output in self.outputs)
        self._minimum = options.min_confidence
        self._skipped: Counter[Output] = Counter()
        self._captions = self._unsure = 0
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            for output in self.outputs:
                stack.callback(output.close, is_complete=error_type is None)
        for output, count in self._skipped.items():
            say(
                f"Skipped {count:,} images that {output.skip_reason}. "
                "--overwrite replaces their captions."
            )
        if self._minimum is not None and self._captions:
            say(
                f"{self._unsure:,} of {self._captions:,} captions are below --min-confidence "
                f"{self._minimum:g}, and were not delivered."
            )

    def check(self, sources: Sources) -> None:
        for output in self.outputs:
            output.check(sources)

    def wanting(self, image: SourceImage) -> tuple[list[Output], list[Problem]]:
        """The outputs that lack this image's caption, and why others cannot take it."""
        outputs, problems = [], []
        for output in self.outputs:
            try:
                if output.wants(image):
                    outputs.append(output)
                else:
                    self._skipped[output] += 1
            except BadSample as error:
                problems.append(Problem(image.name, str(error)))
        table = self.outputs[0] if self.outputs else None
        if isinstance(table, Table) and outputs and table not in outputs:
            # A new caption would pass over the row, which a person may have corrected.
            cause = "has a row in the table. Write its caption with `raycap deliver TABLE`"
            return [], [*problems, Problem(image.name, cause)]
        return outputs, problems

    def write(self, outputs: list[Output], image: SourceImage, line: Line) -> list[Problem]:
        if not self._is_confident(line):
            return []
        problems = []
        for output in outputs:
            try:
                output.write(image, line)
            except BadSample as error:
                problems.append(Problem(image.name, str(error)))
        if len(problems) < len(outputs):
            self.delivered += 1
        return problems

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


def _results_file(out: str, overwrite: bool) -> Output:
    if (file := Location.of(out)).is_dir():
        raise RaycapError(f"--out {out}: is a folder. Name a .csv, .jsonl, .parquet or .json file.")
    kind = FORMATS.get(PurePosixPath(file.name).suffix.lower())
    return Table(file, kind, overwrite) if kind else CocoResults(file)
