"""What an audit finds in a dataset."""

from dataclasses import dataclass
from typing import Any

from raycap.data.samples import Entry, Record
from raycap.data.shards import ShardSet


@dataclass(eq=False, slots=True)
class AuditedImage:
    key: str  # As `stream_samples` gives and takes it.
    entry: Entry


@dataclass(slots=True)
class Finding:
    image: AuditedImage
    caption: str
    score: float  # Low is bad.
    reasons: list[str]

    def as_json(self) -> dict[str, Any]:
        about = {"key": self.image.entry.file_name, "caption": self.caption}
        return about | {"score": round(self.score, 4), "reasons": self.reasons}


@dataclass(frozen=True)
class Audit:
    data: str
    model: str
    source: ShardSet | list[Record]  # To read images again.
    images: int
    findings: list[Finding]  # One for each caption, the most suspect first.
    repeats: dict[str, int]  # Texts that are on many images, and on how many.
    duplicates: list[tuple[AuditedImage, AuditedImage]]  # Each pair spans two splits.

    @property
    def flagged(self) -> int:
        return sum(bool(finding.reasons) for finding in self.findings)
