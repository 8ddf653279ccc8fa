"""WebDataset shards: reading samples from one, and writing one."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raycap.data import images
from raycap.data.samples import (
    BadSample,
    Entry,
    Problem,
    Sample,
    caption_list,
    split_field,
    tag_list,
)
from raycap.data.tars import DamagedShard, Member, read_members
from raycap.storage import Location, fingerprint

_HEAD_BYTES = 1 << 16
_CAPTION_FIELDS = ("captions", "caption")
_PARAGRAPH_FIELDS = ("paragraphs", "paragraph")
_OWN_FIELDS = ("image_id", "file_name", "split", "tags", *_CAPTION_FIELDS, *_PARAGRAPH_FIELDS)


@dataclass(frozen=True)
class Shard:
    """A tar file. Its samples, checksum and size are known where a manifest lists it."""

    location: Location
    split: str | None = None
    samples: int | None = None
    sha256: str | None = None
    size: int | None = None

    def identity(self) -> str:
        """Changes whenever the content may have."""
        if self.sha256:
            return fingerprint(self.sha256, self.split)
        # Hashing all of it would read the dataset on every resume. Its path is left out, so that
        # it can move; its first bytes tell it from another shard of the same size and age.
        head = hashlib.sha256(self.location.read_range(0, _HEAD_BYTES)).hexdigest()
        return fingerprint(head, *self.location.stamp(), self.split)


def read_shard(shard: Shard, need_captions: bool = True) -> Iterator[Sample | Problem]:
    """Every sample in order, or why it is unusable. Raises DamagedShard rather than stop short."""
    seen: set[str] = set()
    count = 0
    members = _named_parts(read_members(shard.location, shard.sha256))
    for key, group in itertools.groupby(members, key=lambda member: member[0]):
        parts = {extension: member for _, extension, member in group}
        count += 1
        where = f"{shard.location}: {key}"
        try:
            if key in seen:
                raise BadSample("its key comes twice; a sample's files must be adjacent in the tar")
            seen.add(key)
            sample = _sample(key, parts, shard.split)
            if need_captions:
                yield from _drop_wordless(sample.entry, where)
            yield sample
        except BadSample as error:
            yield Problem(where, str(error))
    if shard.samples is not None and count != shard.samples:
        cause = f"it holds {count:,} samples and the manifest says {shard.samples:,}"
        raise DamagedShard(shard.location, cause)


def _named_parts(members: Iterable[Member]) -> Iterator[tuple[str, str, Member]]:
    for member in members:
        # The last dot, not the first: img.v1.jpg and img.v2.jpg are two samples.
        key, _, extension = member.name.removeprefix("./").rpartition(".")
        extension = extension.lower()
        hidden = member.name.rpartition("/")[2].startswith(".")
        if key and not hidden and (extension in images.EXTENSIONS or extension in ("json", "txt")):
            yield key.encode(errors="replace").decode(), extension, member


def _sample(key: str, parts: dict[str, Member], folder_split: str | None) -> Sample:
    extension = next((name for name in parts if name in images.EXTENSIONS), None)
    if extension is None:
        raise BadSample("has no image")
    try:
        meta = json.loads(parts["json"].content) if "json" in parts else {}
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .json is not valid JSON: {error}") from error
    meta = meta if isinstance(meta, dict) else {}
    file_name = str(meta.get("file_name") or f"{key}.{extension}")
    image_id, paragraphs = meta.get("image_id"), _texts(meta, _PARAGRAPH_FIELDS)
    # Our own .txt holds a paragraph where there is no caption.
    has_lines = "txt" in parts and not (paragraphs and "captions" in meta)
    entry = Entry(
        image_id=image_id if isinstance(image_id, int | str) else file_name,
        file_name=file_name,
        captions=_texts(meta, _CAPTION_FIELDS)
        or _lines(parts["txt"].content if has_lines else b""),
        split=folder_split or split_field(meta.get("split")),
        fields={name: value for name, value in meta.items() if name not in _OWN_FIELDS},
        paragraphs=paragraphs,
        tags=tag_list(meta.get("tags")),
    )
    _, image, offset = parts[extension]
    return Sample(key, entry, image, None if offset is None else (offset, len(image)))


def _texts(meta: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    return next((caption_list(meta[name]) for name in fields if meta.get(name)), [])


def _lines(text_file: bytes) -> list[str]:
    try:
        return [line for line in text_file.decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise BadSample(f"its .txt is not UTF-8: {error}") from error


def _drop_wordless(entry: Entry, where: str) -> Iterator[Problem]:
    dropped = entry.drop_wordless()
    if not (entry.captions or entry.paragraphs):
        raise BadSample("has no caption with words, in a .txt or a `captions` field of a .json")
    yield from [Problem(where, "a caption has no words")] * dropped


def write_shard(location: Location, split: str, samples: Iterable[Sample]) -> Shard:
    """The same samples give the same bytes, so that caches keyed by the checksum survive."""
    # Imported here: webdataset loads torch, which readers should not wait for.
    from webdataset import TarWriter

    count = 0
    with location.writing() as file:
        with TarWriter(file, encoder=False, mtime=0, user="", group="", keep_meta=False) as writer:
            for sample in samples:
                writer.write(_files_of(sample, split))
                count += 1
        file.flush()
        size = file.tell()
        with Path(file.name).open("rb") as written:
            sha256 = hashlib.file_digest(written, "sha256").hexdigest()
    return Shard(location, split, count, sha256, size)


def _files_of(sample: Sample, split: str) -> dict[str, str | bytes]:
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
