"""Drafts: a model's captions of unlabelled images, which join the training split."""

import math
from collections import defaultdict

from raycap.config import DataConfig
from raycap.data.samples import DRAFT, Record, with_words
from raycap.data.sources.formats.cells import column_key
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.source import open_source
from raycap.data.sources.validation import image_digest, with_embedded
from raycap.errors import RaycapError
from raycap.storage import thread_map


def read_drafts(config: DataConfig, labelled: list[Record]) -> tuple[CaptionTable, str]:
    """The drafts to train on, and a line that accounts for the others."""
    assert config.drafts
    reading = DataConfig(images=config.drafts_images, follow_links=config.follow_links)
    try:
        table = open_source(config.drafts, reading)
    except RaycapError as error:
        cause = str(error).replace("--images", "data.drafts_images")
        raise RaycapError(f"data.drafts: {cause}") from error
    if not isinstance(table, CaptionTable):
        raise RaycapError(
            f"data.drafts: {config.drafts} holds shards. Name a table, as `raycap caption --out` "
            "writes one."
        )
    read = len(table.records)
    _leave_out(table, copies := _copies(table, labelled))
    rated = {name: _confidence(record) for name, record in table.records.items()}
    ranked = sorted((-x, name) for name, x in rated.items() if x is not None)
    doubtful = [name for _, name in ranked[math.ceil(config.drafts_keep * len(ranked)) :]]
    _leave_out(table, doubtful)
    if not table.records:
        raise RaycapError(
            f"{table.file}: every draft is of an image that has real captions. "
            "Caption other images, or leave data.drafts out."
        )
    for record in table.records.values():
        entry, alternatives = record.entry, _alternatives(record)
        table.read += len(alternatives)
        entry.captions += alternatives
        # Every image needs the field of data.group, though a draft's split is fixed.
        entry.split, entry.fields = DRAFT, {config.group: DRAFT} if config.group else {}
    return table, (
        f"{read:,} drafts read = {len(table.records):,} for training + {len(doubtful):,} least "
        f"confident + {len(copies):,} of images with real captions"
    )


def _leave_out(table: CaptionTable, names: list[str]) -> None:
    """They are not faulty, so they do not count towards data.max_rejected."""
    table.read -= sum(table.records.pop(name).entry.text_count for name in names)


def _copies(table: CaptionTable, labelled: list[Record]) -> list[str]:
    """A test image must not be trained on. Only files of equal size are read and compared."""
    by_size = defaultdict(list)
    for record, size in zip(labelled, thread_map(_size, labelled), strict=True):
        by_size[size].append(record)
    drafts = list(table.records.values())
    sized = zip(drafts, thread_map(_size, drafts), strict=True)
    suspects = [(record, size) for record, size in sized if size in by_size]
    rivals = [record for size in {size for _, size in suspects} for record in by_size[size]]
    known = set(_digests(rivals).values())
    found = _digests([record for record, _ in suspects])
    return [name for name, digest in found.items() if digest in known]


def _size(record: Record) -> int | None:
    assert record.image
    return record.image.stamp()[0]


def _digests(records: list[Record]) -> dict[str, bytes]:
    return {
        record.entry.file_name: image_digest(content or record.image.read_bytes())
        for record, content in with_embedded(records)
        if record.image
    }


def _field(record: Record, key: str) -> object:
    return next((x for name, x in record.entry.fields.items() if column_key(name) == key), None)


def _confidence(record: Record) -> float | None:
    """None for an empty cell, as after a correction. A spreadsheet may write 0,7 or 70%."""
    if (cell := _field(record, "confidence")) is None or not (text := str(cell).strip()):
        return None
    try:
        value = float(text.rstrip("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise RaycapError(f"{record.where}: its confidence, {text!r}, is no number.") from None
    return None if math.isnan(value) else value


def _alternatives(record: Record) -> list[str]:
    """The other captions of `--n-best`, unless somebody has corrected the best one."""
    rows = _field(record, column_key("n_best"))
    if not isinstance(rows, list):
        return []
    listed = (row.get("caption") for row in rows if isinstance(row, dict))
    texts = with_words(text for text in listed if isinstance(text, str))
    return texts[1:] if texts[:1] == record.entry.captions else []
