"""A dataset's samples one after another, for commands that read it without Ray.

A sample's key says where its image is, and so is unique in the dataset.
"""

import tempfile
from collections.abc import Container, Iterator
from dataclasses import replace

from raycap.data.listing import read_at_most
from raycap.data.samples import BadSample, Problem, Record, Sample
from raycap.data.shards import ShardSet, check_size, read_shard
from raycap.data.shards.shard_set import drop_damaged_shards
from raycap.data.shards.tars import MAX_MEMBER_BYTES
from raycap.data.sources.validation import with_embedded
from raycap.errors import RaycapError
from raycap.storage import Location, thread_map


def whole_shards(found: ShardSet, skip_damaged: bool) -> ShardSet:
    """Before any slow work on them. To skip the damaged ones, all are read through."""
    if not skip_damaged:
        thread_map(check_size, found.shards)
        return found
    with tempfile.TemporaryDirectory() as marks:
        return drop_damaged_shards(found, Location.of(marks))


def stream_samples(
    source: ShardSet | list[Record], keys: Container[str] | None = None, need_captions: bool = True
) -> Iterator[Sample | Problem]:
    """With `keys`, only those samples."""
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
        yield _sample(record, embedded)


def _sample(record: Record, content: bytes | None) -> Sample | Problem:
    name = record.entry.file_name
    try:
        if isinstance(record.image, Location):
            content = read_at_most(record.image, MAX_MEMBER_BYTES)
        elif record.image and content is None:
            content = record.image.read_bytes()
    except (BadSample, RaycapError) as error:
        if isinstance(record.image, Location) and not record.image.is_local:
            raise  # A failure of the remote store does not make the image bad.
        return Problem(name, str(error))
    if content is None:
        return Problem(name, f"the file is over {MAX_MEMBER_BYTES >> 20} MiB")
    return Sample(name, record.entry, content)
