"""What `raycap inspect` and `raycap audit` find in a dataset."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Any

from raycap.data.samples import Entry, Record, sentences_to_parse
from raycap.data.shards import ShardSet
from raycap.data.splits import LEFT_OUT, CopyCounts
from raycap.storage import stable_hash
from raycap.text.parsers import load_parser

_EXAMPLES = 5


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
    duplicates: list[tuple[AuditedImage, AuditedImage]]  # First those in two splits.
    copies: CopyCounts

    @property
    def flagged(self) -> int:
        return sum(bool(finding.reasons) for finding in self.findings)


def length_stats(counts: Counter[int]) -> dict[str, float]:
    """Summarise a histogram of caption lengths, in words."""
    ordered = sorted(counts.elements()) or [0]
    return {
        "min": ordered[0],
        "median": ordered[len(ordered) // 2],
        "mean": round(sum(ordered) / len(ordered), 1),
        "p99": ordered[len(ordered) * 99 // 100],
        "max": ordered[-1],
    }


def example_parses(entries: list[Entry]) -> list[dict[str, Any]]:
    """Parse a few captions with the built-in parser. The choice does not depend on row order."""
    chosen = heapq.nsmallest(_EXAMPLES, entries, key=lambda e: stable_hash(f"show:{e.file_name}"))
    texts = [text for entry in chosen for text in sentences_to_parse(entry, "sentence")[:1]]
    return [
        {"caption": text, "skeleton": parse.skeleton, "attributes": parse.attributes}
        for text, parse in zip(texts, load_parser("chunker").parse(texts), strict=True)
    ]


def in_several_splits(copies: list[list[Entry]]) -> list[dict[str, list[str]]]:
    """Each picture that the data puts in several splits, with its copies' names by split."""
    found = []
    for group in copies:
        names: dict[str, list[str]] = {}
        for entry in sorted(group, key=lambda entry: entry.file_name):
            names.setdefault(stated_split(entry), []).append(entry.file_name)
        if len(names) > 1:
            found.append(names)
    return found


def stated_split(entry: Entry) -> str:
    """An entry's split, or the one that it is left out of."""
    return "train" if entry.split == LEFT_OUT else str(entry.split)
