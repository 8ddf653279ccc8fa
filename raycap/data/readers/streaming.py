"""Read a dataset's images one after another without Ray, to use them or to check them."""

import hashlib
import os
import tempfile
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

from raycap.config import DataConfig
from raycap.data import images
from raycap.data.batching import bounded_batches
from raycap.data.duplicates import DuplicateFinder, thumbnail
from raycap.data.listing import read_at_most
from raycap.data.readers.parquet import EmbeddedImage, read_images
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import BadSample, Entry, Problem, Record, Sample
from raycap.data.shards import ShardSet, check_size, read_shard
from raycap.data.shards.shard_set import drop_damaged_shards
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError
from raycap.progress import Progress
from raycap.storage import Location, thread_map

_BATCH = 256


def whole_shards(found: ShardSet, skip_damaged: bool) -> ShardSet:
    """Check shards before any slow work. To skip the damaged ones, all are read through."""
    if not skip_damaged:
        thread_map(check_size, found.shards)
        return found
    with tempfile.TemporaryDirectory() as marks:
        return drop_damaged_shards(found, Location.of(marks))


def stream_samples(
    source: ShardSet | list[Record], keys: Container[str] | None = None, need_captions: bool = True
) -> Iterator[Sample | Problem]:
    """A sample's key says where its image is, and so is unique. `keys` selects among them."""
    if isinstance(source, ShardSet):
        for shard in source.shards:
            for item in read_shard(shard, need_captions):
                if isinstance(item, Sample):
                    item = replace(item, key=f"{shard.location}: {item.key}")
                if keys is None or (isinstance(item, Sample) and item.key in keys):
                    yield item
        return
    records = [record for record in source if keys is None or record.entry.file_name in keys]
    for record, embedded in with_embedded(records):
        name = record.entry.file_name
        try:
            yield Sample(name, record.entry, _read_image(record, embedded))
        except BadSample as error:
            yield Problem(name, str(error))


@dataclass(frozen=True)
class _SpooledImage:
    file: IO[bytes]
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, self.offset)

    def stamp(self) -> tuple[int, int]:
        return self.size, self.offset


def image_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def check_images(
    table: CaptionTable,
    records: list[Record],
    spool: IO[bytes] | None = None,
    finder: DuplicateFinder[Entry] | None = None,
) -> dict[str, bytes]:
    """Drop the records whose image does not decode, and return the others' digests by name.

    Those are also added to `finder`.
    Parquet is fast only in row order, so its images are copied to `spool` for random access.
    """
    digests = {}
    check = partial(_check, wants_thumbnail=finder is not None)
    loaded = with_embedded(records)
    with Progress("check", len(records), "images") as progress:
        for batch in bounded_batches(loaded, _BATCH, lambda item: len(item[1] or b"")):
            for (record, content), result in zip(batch, thread_map(check, batch), strict=True):
                if isinstance(result, str):
                    table.drop(record.entry.file_name, result)
                    continue
                digests[record.entry.file_name], small = result
                if finder:
                    finder.add(record.entry, small)
                if spool and content:
                    record.image = _SpooledImage(spool, spool.tell(), len(content))
                    spool.write(content)
            progress.advance(len(batch))
    if spool:
        spool.flush()
    return digests


def drop_ungrouped(table: CaptionTable, config: DataConfig) -> None:
    """Reject the records that lack data.group's field."""
    for name, record in list(table.records.items()) if config.group else ():
        try:
            record.entry.split_hash(config.group)
        except BadSample as error:
            table.drop(name, str(error))


def split_records(
    table: CaptionTable, config: DataConfig, copies: Sequence[Sequence[Entry]] = ()
) -> list[Record]:
    """Give each record its final split, and drop those that lack data.group's field."""
    drop_ungrouped(table, config)
    assign_splits([record.entry for record in table.records.values()], config, copies)
    return list(table.records.values())


def with_embedded(records: list[Record]) -> Iterator[tuple[Record, bytes | None]]:
    """Each record, with its image's bytes if they are in a Parquet file. Those come last."""
    yield from ((record, None) for record in records if not isinstance(record.image, EmbeddedImage))
    cells = {r.image: r for r in records if isinstance(r.image, EmbeddedImage)}
    in_order = sorted(cells, key=lambda image: (image.file, image.row))
    yield from zip(map(cells.__getitem__, in_order), read_images(in_order), strict=True)


def _check(item: tuple[Record, bytes | None], wants_thumbnail: bool) -> tuple[bytes, bytes] | str:
    """The image's digest and any thumbnail, or why it is unusable."""
    record, embedded = item
    try:
        content = _read_image(record, embedded)
        if wants_thumbnail:
            return image_digest(content), thumbnail(content)
        images.check(content)
    except BadSample as error:
        return f"{record.image}: {error}"
    return image_digest(content), b""


def _read_image(record: Record, embedded: bytes | None) -> bytes:
    content = embedded
    try:
        if isinstance(record.image, Location):
            content = read_at_most(record.image, MAX_MEMBER_BYTES)
        elif record.image and embedded is None:
            content = record.image.read_bytes()
    except RaycapError as error:
        if isinstance(record.image, Location) and not record.image.is_local:
            raise  # A failure of the remote store does not make the image bad.
        raise BadSample(str(error).removeprefix(f"{record.image}: ")) from error
    if content is None or len(content) > MAX_MEMBER_BYTES:
        raise BadSample(f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
    return content
