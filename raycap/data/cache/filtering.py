"""A shard's captions file without the training captions that score worst.

The features file is shared with the unfiltered data. An image that loses all its captions keeps
its row, under a split that nothing reads.
"""

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import itemgetter
from typing import Any

from raycap.data.cache.files import CachedSample, ShardReader, read_cosines
from raycap.data.cache.index import Block
from raycap.data.samples import DROPPED
from raycap.storage import Location
from raycap.text.boilerplate import judge

# Fine enough that a bin holds under a ten-thousandth of a large dataset's captions.
BINS_PER_UNIT = 1 << 17
_MAX_LISTED = 1000


@dataclass
class Dropped:
    captions: int = 0
    images: int = 0  # That have no caption left.
    worst: list[dict[str, Any]] = field(default_factory=list)  # As `audit --json` prints them.

    def __add__(self, other: "Dropped") -> "Dropped":
        worst = heapq.nsmallest(_MAX_LISTED, self.worst + other.worst, key=itemgetter("score"))
        return Dropped(self.captions + other.captions, self.images + other.images, worst)


@dataclass(frozen=True)
class ShardFilter:
    blocks: list[Block]  # The training images of one shard.
    cosines: Location
    target: Location

    def histogram(self) -> Counter[int]:
        judged = self._judged(ShardReader(self.blocks[0].files))
        return Counter(_bin(score) for _, verdicts in judged for score, _ in verdicts)

    def write(self, lowest_kept: int) -> Dropped:
        """Write the captions that score in bin `lowest_kept` or above, and list the others."""
        reader = ShardReader(self.blocks[0].files)
        lines, changed = [], {}
        for row, verdicts in self._judged(reader):
            keeps = [_bin(score) >= lowest_kept for score, _ in verdicts]
            if all(keeps):
                continue
            changed[row.key] = _with_only(row, keeps)
            lines += [
                {"key": row.entry.file_name, "caption": text, "score": round(x, 4), "reasons": why}
                for text, (x, why), keep in zip(row.entry.captions, verdicts, keeps, strict=True)
                if not keep
            ]
        if not self.target.exists():
            listed = self.target.parent / self.target.name.replace(".parquet", ".dropped.jsonl")
            listed.write_bytes("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            reader.copy_captions(self.target, changed)
        emptied = sum(not row.parses for row in changed.values())
        return Dropped() + Dropped(len(lines), emptied, lines)  # The sum keeps only the worst.

    def _judged(
        self, reader: ShardReader
    ) -> Iterator[tuple[CachedSample, list[tuple[float, list[str]]]]]:
        cosines = read_cosines(self.cosines)
        for row in (row for block in self.blocks for row in block.read_parsed(reader)):
            if row.key in cosines:
                pairs = zip(row.entry.captions, cosines[row.key], strict=True)
                yield row, [judge(text, row.entry.file_name, cosine) for text, cosine in pairs]


def lowest_kept_bin(histogram: Counter[int], share: float) -> int:
    """The threshold that drops at most `share`. Captions of one bin stay or go together."""
    allowed = round(share * histogram.total())
    for number in sorted(histogram):
        allowed -= histogram[number]
        if allowed < 0:
            return number
    return max(histogram, default=0)


def _bin(score: float) -> int:
    return round(score * BINS_PER_UNIT)


def _with_only(row: CachedSample, keeps: list[bool]) -> CachedSample:
    split = row.entry.split if any(keeps) else DROPPED
    entry = replace(row.entry, captions=list(compress(row.entry.captions, keeps)), split=split)
    return replace(row, entry=entry, parses=list(compress(row.parses, keeps)))
