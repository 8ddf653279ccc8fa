"""WebDataset shards: reading samples from one, and writing one."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from raycap.data import images
from raycap.data.cleaning import Cleaner
from raycap.data.image_names import is_mask_name
from raycap.data.sample_files import Files, choose_image, describe, describe_image
from raycap.data.samples import NO_WORDS, BadSample, Entry, Problem, Sample, split_in
from raycap.data.shards.drafts import Drafts
from raycap.data.shards.members import Group, group_members, max_member_size
from raycap.data.shards.tars import DamagedShard, Member, read_members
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
    image_member: str | None = None  # Which image to take, of a sample that has several.
    excluded: tuple[str, ...] = ()  # Keys that a file beside the shard rules out.
    clean: bool = False
    skip_flagged: bool = False
    text_lines: str | None = None
    images_key: str | None = None  # A fingerprint of its images without their captions.
    drafts: Drafts | None = None  # A model's captions, which replace any that it has.

    def images_identity(self) -> str:
        """A cache key for features. Where raycap can tell, other captions leave it as it is."""
        key = self.images_key if self.images_key and not self.caption_fields else self.identity()
        return fingerprint(key, self.clean, self.skip_flagged)  # These may leave images out.

    def identity(self) -> str:
        """A cache key that changes whenever the samples may have changed."""
        if self.drafts:
            return fingerprint(self.images_key, self.drafts.key)
        reading = (self.caption_fields, self.split_field, self.prefix)
        unusual: list[tuple] = [] if reading == ((), "split", "") else [reading]
        if self.text_lines:
            unusual.append((self.text_lines,))
        if self.sha256:
            return fingerprint(self.sha256, self.split, *unusual)
        if self.clean or self.image_member or self.excluded:
            unusual.append((self.image_member or "", self.excluded, self.skip_flagged))
        # Hashing the whole file would read the dataset on every resume. The path is left out so
        # that the file can move; the first bytes tell apart shards of the same size and age.
        head = hashlib.sha256(self.location.read_range(0, _HEAD_BYTES)).hexdigest()
        return fingerprint(head, *self.location.stamp(), self.split, *unusual)


def read_shard(shard: Shard, need_captions: bool = True) -> Iterator[Sample | Problem]:
    """Yield each sample or a Problem, and last the notes of what was cleaned.

    A truncated tar raises DamagedShard.
    """
    if shard.drafts:
        pictures = read_shard(replace(shard, drafts=None), need_captions=False)
        yield from shard.drafts.captioned(shard.location, pictures)
        return
    cleaner = Cleaner(shard.clean, shard.skip_flagged, shard.text_lines)
    seen: set[str] = set()
    excluded, location, count = set(shard.excluded), str(shard.location), 0
    members = read_members(shard.location, shard.sha256, max_member_size)
    named = tuple(name.lower().lstrip(".") for name in shard.caption_fields)
    for group in group_members(members, named):
        count += 1
        where = f"{location}: {group.key}"
        if group.key in excluded:
            cleaner.counts["of samples that the file of splits excludes"] += 1
            continue
        for _ in range(group.replaced):
            yield Problem(where, "a later image of the same name replaces it")
        try:
            if group.key in seen:
                raise BadSample(
                    "its key comes twice; a sample's files must be adjacent in the tar, "
                    "as `tar --sort=name` puts them"
                )
            seen.add(group.key)
            if not group.images:
                raise BadSample("has no image next to it in the tar")
            if need_captions:
                yield from _captioned(group, shard, cleaner, where)
            else:
                yield from _pictures(group, shard)
        except BadSample as error:
            yield error.at(where)
    if shard.samples is not None and count != shard.samples:
        cause = f"it holds {count:,} samples and the manifest says {shard.samples:,}"
        raise DamagedShard(shard.location, cause)
    yield from cleaner.notes(f"{location}: all samples")


def _captioned(
    group: Group, shard: Shard, cleaner: Cleaner, where: str
) -> Iterator[Sample | Problem]:
    """The group's sample, unless its captions are all left out."""
    image, files = group.images[choose_image(group.images, shard.image_member)], _files(group)
    if shard.sha256 and not shard.caption_fields:
        files.pop("txt", None)  # raycap wrote it, from the .json.
    if not (entry := describe(_name(image, shard), files, shard.caption_fields, cleaner)):
        return
    sample, had_text = _sample(image, entry, shard), bool(entry.text_count)
    wordless = cleaner.clean(entry)
    if entry.text_count:
        for _ in range(wordless):
            yield Problem(where, NO_WORDS)
        yield sample
    elif wordless or not had_text:
        others = [name for name in files if name not in ("txt", "json")]
        example = f", such as {others[0]}" if others else ""
        raise BadSample(
            "has no caption with words, in a .txt or a `captions` field of a .json "
            f"(--caption-column names another{example})"
        )


def _pictures(group: Group, shard: Shard) -> Iterator[Sample]:
    """Where no caption says which image is meant, each view is a sample. Masks are none."""
    by_stem: dict[str, list[str]] = {}
    for name in group.images:
        if name in images.EXTENSIONS or not is_mask_name(name):
            by_stem.setdefault(name.rpartition(".")[0], []).append(name)
    for stem, names in by_stem.items():
        name = min(names, key=lambda x: (x != shard.image_member, x in images.HEIF_EXTENSIONS))
        files = _files(group) if len(by_stem) == 1 or not stem else {}
        entry = describe_image(_name(group.images[name], shard), files)
        if not entry.file_name.isascii():  # Only the name is used, and it must fit into UTF-8.
            Entry("", entry.file_name, []).check_limits()
        yield _sample(group.images[name], entry, shard)


def _files(group: Group) -> Files:
    return {name: None if x.too_large else x.content for name, x in group.parts.items()}


def _name(image: Member, shard: Shard) -> str:
    stem, _, extension = image.name.rpartition(".")
    return f"{shard.prefix}{stem}.{extension.lower()}"


def _sample(image: Member, entry: Entry, shard: Shard) -> Sample:
    # In raycap's own shards, the splits were settled when they were written.
    search = shard.clean and shard.split_field == "split" and not shard.sha256
    entry.split = shard.split or split_in(entry.fields, shard.split_field or "split", search)
    entry.fields.pop("split", None)
    extent = None if image.offset is None else (image.offset, len(image.content))
    return Sample(image.name.rpartition(".")[0], entry, image.content, extent)


def write_shard(location: Location, split: str | None, samples: Iterable[Sample]) -> Shard:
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


def _sample_files(sample: Sample, split: str | None) -> dict[str, str | bytes]:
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
