"""A shard's images with the captions that `raycap caption-shards` wrote for them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.authors import Stamp
from raycap.data.samples import DRAFT, DROPPED, BadSample, Entry, Problem, Sample, with_words
from raycap.errors import RaycapError
from raycap.storage import Location

_COLUMNS = ("shard", "key", "caption", "confidence", "error", "stamp")


@dataclass(frozen=True)
class Drafts:
    file: Location
    least_confidence: float
    group: str | None  # Every image needs the field of data.group, though a draft's split is fixed.
    key: str  # A fingerprint of the captions, and of which are kept.

    def captioned(
        self, shard: Location, items: Iterable[Sample | Problem]
    ) -> Iterator[Sample | Problem]:
        """A doubtful draft stays, in a split that nothing reads, so any share has one cache."""
        rows = {row["key"]: row for row in read_rows(self.file)}
        for item in items:
            if isinstance(item, Problem):
                yield item
            elif row := rows.pop(item.key, None):  # Otherwise somebody has deleted it.
                try:
                    yield replace(item, entry=self._entry(item.entry, row))
                except BadSample as error:
                    yield Problem(f"{shard}: {item.key}", str(error))
        if any(map(has_caption, rows.values())):
            raise not_its_shard(self.file, shard)

    def _entry(self, image: Entry, row: dict[str, Any]) -> Entry:
        if not has_caption(row):
            raise BadSample(f"has no draft: {row['error'] or 'its caption has no words'}")
        split = DRAFT if is_kept(row, self.least_confidence) else DROPPED
        fields = {self.group: DRAFT} if self.group else {}
        return Entry(image.image_id, image.file_name, [row["caption"]], split, fields)


def has_caption(row: dict[str, Any]) -> bool:
    return bool(with_words([row["caption"] or ""]))


def is_unedited(row: dict[str, Any]) -> bool:
    stamp = Stamp.parse(row["stamp"])
    return bool(stamp and stamp.matches(row["caption"] or ""))


def is_kept(row: dict[str, Any], least_confidence: float) -> bool:
    """A row without a confidence, as after a correction, is always kept."""
    return row["confidence"] is None or not row["confidence"] < least_confidence


def read_rows(file: Location) -> list[dict[str, Any]]:
    content = file.read_bytes()
    try:
        if file.name.endswith(".parquet"):
            table = pq.ParquetFile(pa.BufferReader(content))
            present = [name for name in _COLUMNS if name in table.schema_arrow.names]
            rows = table.read(present, use_threads=False).to_pylist()
        else:
            rows = [json.loads(line) for line in content.splitlines() if line.strip()]
        return [_checked(row) for row in rows]
    except (pa.ArrowException, ValueError, TypeError, KeyError, OSError) as error:
        raise RaycapError(
            f"{file}: is not as `raycap caption-shards` wrote it ({error!r}). "
            "Delete it, and repeat that command."
        ) from error


def _checked(row: dict[str, Any]) -> dict[str, Any]:
    row = dict.fromkeys(_COLUMNS) | row
    if not all(isinstance(text, str) for text in (row["shard"], row["key"], row["caption"] or "")):
        raise ValueError("a row's shard, key or caption is no text")
    is_corrected = row["stamp"] and not is_unedited(row)
    is_empty = row["confidence"] in (None, "") or is_corrected
    return row | {"confidence": None if is_empty else float(row["confidence"])}


def not_its_shard(file: Location, shard: Location) -> RaycapError:
    return RaycapError(
        f"{shard}: has changed since {file} was written, or is another shard. Repeat the "
        "`raycap caption-shards` command, which captions only the shards that have changed."
    )
