"""WebDataset shards: reading samples from one, and writing one."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from raycap.data import images
from raycap.data.samples import NO_WORDS, BadSample, Entry, Problem, Sample, split_field
from raycap.data.shards.members import (
    Group,
    describe,
    find_unused_text,
    group_members,
    max_member_size,
)
from raycap.data.shards.tars import DamagedShard, read_members
from raycap.storage import Location, fingerprint

_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Shard:
    """A tar file. Its samples, checksum and size are known where a manifest lists it."""

    location: Location
    split: str | None = None
    samples: int | None = None
    sha256: str | None = None
    size: int | None = None
    caption_fields: tuple[str, ...] = ()  # JSON fields or extensions, instead of the usual ones.
    split_field: str = "split"
    prefix: str = ""  # Put before image names, if keys restart in each shard.

    def identity(self) -> str:
        """A cache key that changes whenever the samples may have changed."""
        reading = (self.caption_fields, self.split_field, self.prefix)
        unusual = [] if reading == ((), "split", "") else [reading]
        if self.sha256:
            return fingerprint(self.sha256, self.split, *unusual)
        # Hashing the whole file would read the dataset on every resume. The path is left out so
        # that the file can move; the first bytes tell apart shards of the same size and age.
        head = hashlib.sha256(self.location.read_range(0, _HEAD_BYTES)).hexdigest()
        return fingerprint(head, *self.location.stamp(), self.split, *unusual)


def read_shard(shard: Shard, need_captions: bool = True) -> Iterator[Sample | Problem]:
    """Yield each sample, or a Problem for an unusable one. A truncated tar raises DamagedShard."""
    seen: set[str] = set()
    count = 0
    members = read_members(shard.location, shard.sha256, max_member_size)
    for group in group_members(members, shard.caption_fields):
        count += 1
        where = f"{shard.location}: {group.key}"
        for _ in range(group.replaced):
            yield Problem(where, "a later image of the same name replaces it")
        try:
            if group.key in seen:
                raise BadSample(
                    "its key comes twice; a sample's files must be adjacent in the tar, "
                    "as `tar --sort=name` puts them"
                )
            seen.add(group.key)
            sample = _sample(group, shard, need_captions)
            if need_captions:
                sample.entry.check_limits()
                dropped = sample.entry.drop_wordless()
                if not sample.entry.text_count:
                    raise BadSample(
                        "has no caption with words, in a .txt or a `captions` field of a .json "
                        "(--caption-column names another)"
                    )
                yield from (Problem(where, NO_WORDS) for _ in range(dropped))
            elif not sample.entry.file_name.isascii():
                # Only the name is used, and it must fit into UTF-8.
                Entry("", sample.entry.file_name, []).check_limits()
            yield sample
        except BadSample as error:
            yield Problem(where, str(error))
    if shard.samples is not None and count != shard.samples:
        cause = f"it holds {count:,} samples and the manifest says {shard.samples:,}"
        raise DamagedShard(shard.location, cause)


def _sample(group: Group, shard: Shard, need_captions: bool) -> Sample:
    extension = group.image
    if extension is None:
        raise BadSample("has no image next to it in the tar")
    name = f"{shard.prefix}{group.key}.{extension}"
    entry = describe(name, group.parts, shard.caption_fields, need_captions)
    entry.split = shard.split or split_field(entry.fields.get(shard.split_field))
    entry.fields.pop("split", None)
    _, image, offset, _ = group.parts[extension]
    extent = None if offset is None else (offset, len(image))
    captions_are_certain = shard.sha256 or shard.caption_fields
    unused_text = None if captions_are_certain else find_unused_text(entry, group.parts)
    return Sample(group.key, entry, image, extent, unused_text)


def write_shard(location: Location, split: str, samples: Iterable[Sample]) -> Shard:
    """Write one tar. The same samples give the same bytes, so its cached features survive."""
    # Imported here: webdataset loads torch, which readers should not wait for.
    from webdataset import TarWriter

    count = 0
    with location.writing() as file:
        with TarWriter(file, encoder=False, mtime=0, user="", group="", keep_meta=False) as writer:
            for sample in samples:
                writer.write(_sample_files(sample, split))
                count += 1
        file.flush()
        size = file.tell()
        with Path(file.name).open("rb") as written:
            sha256 = hashlib.file_digest(written, "sha256").hexdigest()
    return Shard(location, split, count, sha256, size)


def _sample_files(sample: Sample, split: str) -> dict[str, str | bytes]:
    entry = sample.entry
    meta = {"image_id": entry.image_id, "file_name": entry.file_name, "split": split}
    more = {name: texts for name in ("paragraphs", "tags") if (texts := getattr(entry, name))}
    return {
        "__key__": sample.key,
        images.check(sample.image): sample.image,
        "json": json.dumps(entry.fields | meta | {"captions": entry.captions} | more).encode(),
        # For tools that expect one caption an image.
        "txt": (entry.captions or entry.paragraphs)[0].encode(),
    }
