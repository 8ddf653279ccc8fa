"""Sets of shards: find them by folder or pattern, drop damaged ones, and keep their manifest."""

import contextlib
import itertools
import math
import posixpath
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from raycap.config import DataConfig
from raycap.data.listing import Listing, list_files
from raycap.data.rejects import ReadStats, refuse_ambiguity
from raycap.data.samples import Problem, Sample, is_rejection
from raycap.data.shards.shard import Shard, read_shard
from raycap.data.shards.split_files import read_split_files, refuse_unread_splits
from raycap.data.shards.tars import DamagedShard, is_tar
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.storage import Location, thread_map

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1  # In the keys of ingested shards.
# Present while shards are being written. It also tells an interrupted ingest from a user's files.
UNFINISHED = "ingest-unfinished"
ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_PROBED_SHARDS, _PROBED_SAMPLES = 4, 32
_MANIFEST_FORMAT = "raycap-shards"
# An ordered `map` of a check over shards, which may run on a cluster.
MapFn = Callable[[Callable[[Shard], Problem | None], list[Shard]], Iterable[Problem | None]]


@dataclass
class ShardSet:
    """Shards, with the problems and warnings from when they were written."""

    shards: list[Shard]
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    read_stats: ReadStats | None = None  # Of the caption file that they were written from.
    missing: float = 0.0  # The share of a pattern's shards that are not there.

    def joined(self, other: "ShardSet") -> "ShardSet":
        """Both sets as one, with this one's `read_stats`."""
        problems, warnings = self.problems + other.problems, self.warnings + other.warnings
        return ShardSet(
            self.shards + other.shards, problems, warnings, self.read_stats, self.missing
        )


def find_shards(data: str) -> ShardSet | None:
    """The shards that `data` names, or None if it names something else."""
    # Captioning needs no splits, and finds its finished files by identities that include them.
    config = DataConfig(split_folders=False, split_files=False, clean=False, max_rejected=1)
    return detect_shards(list_files(Location.of(data), gaps=True), config)


def detect_shards(listing: Listing, config: DataConfig) -> ShardSet | None:
    root = listing.root
    if listing.is_folder and root / MANIFEST in listing.files and has_manifest(root):
        return _apply_config(read_manifest(root), config)
    if listing.is_folder and root / UNFINISHED in listing.files:
        raise RaycapError(f"{root}: its ingest did not finish. Run `raycap ingest` again.")
    tars = [file for file in listing.files if file.name.lower().endswith(ENDINGS)]
    tars = replace(listing, files=tars).without_litter()
    if not tars and not listing.is_folder:
        named = config.format == "webdataset" or is_tar(listing.files[0].read_range(0, 512))
        tars = listing.files if named else []
    if not tars:
        return None
    for tar in tars:  # A shard's name is stored in Parquet files, which hold only UTF-8.
        if tar.uri.encode(errors="replace").decode() != tar.uri:
            raise RaycapError(f"{tar}: this shard's path is not UTF-8. Rename it.")
    shards = list(map(Shard, tars, listing.splits_of(tars)))
    warnings = listing.check_complete(config.max_rejected)
    found = _apply_config(ShardSet(shards, [], warnings, missing=listing.missing_share), config)
    if config.split_files:
        _split_by_files(found, listing)
    if config.split_folders:
        likely = listing.likely_splits([shard.location for shard in found.shards])
        found.shards = _split_by_folders(found.shards, likely)
    if config.prefix_keys or (config.prefix_keys is None and _keys_restart(found.shards)):
        above = Location(posixpath.commonprefix([tar.uri for tar in tars]).rpartition("/")[0])
        found.shards = [
            replace(shard, prefix=f"{shard.location.relative_to(above)}/") for shard in found.shards
        ]
    return found


def _split_by_files(found: ShardSet, listing: Listing) -> None:
    stated = read_split_files(listing, [shard.location for shard in found.shards])
    if unused := [shard.location for shard in found.shards if stated.leaves_out(shard.location)]:
        found.warnings.append(
            f"{len(unused):,} shards, such as {unused[0]}, are left out, as "
            f"{stated.file or 'a file beside them'} excludes them or lists them for no split."
        )
    found.shards = [
        replace(
            shard,
            split=stated.splits.get(shard.location, shard.split),
            excluded=tuple(sorted(map(str, stated.excluded.get(shard.location, ())))),
        )
        for shard in found.shards
        if not stated.leaves_out(shard.location)
    ]
    if not found.shards:
        raise RaycapError(f"{found.warnings[-1]} To use them, add --set data.split_files=false.")


def _split_by_folders(shards: list[Shard], likely: list[str | None]) -> list[Shard]:
    """Use folders like val2017, unless samples state splits, as Karpathy's do within val2014."""
    pairs = list(zip(shards, likely, strict=True))
    firsts = {split: shard for shard, split in reversed(pairs) if split and not shard.split}
    if any(sample.entry.split for shard in firsts.values() for sample in _first_samples(shard)):
        return shards
    return [replace(shard, split=shard.split or split) for shard, split in pairs]


def check_first_samples(found: ShardSet, listing: Listing, config: DataConfig) -> None:
    """Stop in seconds, and not after a pass over the data, if the shards need a flag.

    Such a sample that comes later is rejected, and counts towards data.max_rejected.
    """
    if not found.shards or found.shards[0].sha256:
        return
    probed = found.shards[:: math.ceil(len(found.shards) / _PROBED_SHARDS)]
    heads = thread_map(first_items, probed)
    items = [item for head in heads for item in head]
    samples = [item for item in items if isinstance(item, Sample)]
    problems = [item for item in items if isinstance(item, Problem) and is_rejection(item)]
    if config.clean:
        refuse_ambiguity(problems, config.max_rejected)
    if problems and not samples and config.max_rejected is None:
        # A text without its image is less to the point than an image without its text.
        first = max(problems, key=lambda problem: "--" in problem.cause)
        raise RaycapError(f"{first.where}: {first.cause}. None of the first samples is usable.")
    has_splits = any(x.split for x in found.shards) or any(x.entry.split for x in samples)
    if config.split_files and listing.is_folder and not has_splits:
        refuse_unread_splits(listing)


def _apply_config(found: ShardSet, config: DataConfig) -> ShardSet:
    reading: dict[str, Any] = {
        "caption_fields": tuple(config.caption_column or ()),
        "split_field": "split" if config.split_column is None else config.split_column,
        "image_member": config.image_column,
        "text_lines": config.text_lines,
        "clean": config.clean,
        "skip_flagged": config.clean and config.skip_flagged,
    }
    found.shards = [replace(shard, **reading) for shard in found.shards]
    return found


def _keys_restart(shards: list[Shard]) -> bool:
    """Whether the first two shards of a split begin with some of the same names."""
    for split in dict.fromkeys(shard.split for shard in shards):
        pair = [shard for shard in shards if shard.split == split][:2]
        if len(pair) == 2:
            first, second = ({s.entry.file_name for s in _first_samples(one)} for one in pair)
            return bool(first & second)
    return False


def _first_samples(shard: Shard) -> list[Sample]:
    # Several, because img2dataset leaves out the key of each download that failed.
    return [item for item in first_items(shard, 8, need_captions=False) if isinstance(item, Sample)]


def first_items(
    shard: Shard, count: int = _PROBED_SAMPLES, need_captions: bool = True
) -> list[Sample | Problem]:
    # An unreadable file is reported when it is read in full, but a store that is down at once.
    with contextlib.suppress(RaycapError if shard.location.is_local else DamagedShard):
        items = itertools.islice(read_shard(shard, need_captions), count)
        return [replace(item, image=b"") if isinstance(item, Sample) else item for item in items]
    return []


def has_manifest(folder: Location) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    content = (folder / MANIFEST).read_json()
    return isinstance(content, dict) and content.get("format") == _MANIFEST_FORMAT


def read_manifest(folder: Location) -> ShardSet:
    manifest = read_stored(folder / MANIFEST)
    try:
        shards = [listed_shard(folder, row) for row in manifest["shards"]]
        problems = [Problem(**row) for row in manifest["problems"]]
        stats = ReadStats(**manifest["account"]) if manifest.get("account") else None
        return ShardSet(shards, problems, list(manifest["warnings"]), stats)
    except (KeyError, TypeError, AttributeError) as error:
        raise RaycapError(f"{folder / MANIFEST}: damaged ({error!r}). Ingest again.") from error


def listed_shard(folder: Location, row: dict) -> Shard:
    if ".." in row["path"].split("/"):
        raise RaycapError(f"{folder / MANIFEST}: {row['path']} leaves its folder. Ingest again.")
    facts = row["split"], row["samples"], row["sha256"], row["bytes"]
    return Shard(folder / row["path"], *facts, images_key=row.get("images"))


def manifest_row(folder: Location, shard: Shard) -> dict:
    return {
        "path": shard.location.relative_to(folder),
        "split": shard.split,
        "samples": shard.samples,
        "bytes": shard.size,
        "sha256": shard.sha256,
        "images": shard.images_key,
    }


def check_size(shard: Shard) -> None:
    """Detect a missing or truncated shard without reading it."""
    size = shard.location.info().size
    if size is None:
        raise DamagedShard(shard.location, "the file is missing")
    if shard.size is not None and size != shard.size:
        cause = f"it has {size:,} bytes and the manifest says {shard.size:,}"
        raise DamagedShard(shard.location, cause)


def write_manifest(folder: Location, found: ShardSet, source: str) -> None:
    manifest = {
        "format": _MANIFEST_FORMAT,
        "source": source,
        "shards": [manifest_row(folder, shard) for shard in found.shards],
        "problems": [asdict(problem) for problem in found.problems],
        "warnings": found.warnings,
        "account": found.read_stats and asdict(found.read_stats),
    }
    write_stored(folder / MANIFEST, manifest)


def as_problem(error: DamagedShard) -> Problem:
    return Problem(str(error.shard), f"damaged shard: {error.cause}")


def drop_damaged_shards(found: ShardSet, cache: Location, map_fn: MapFn = thread_map) -> ShardSet:
    """Read each shard to its end, unless `cache` records that it is intact.

    A damaged shard is dropped whole. The others keep their identities, and so their caches.
    """
    results = list(map_fn(partial(_check_shard, cache / "whole"), found.shards))
    whole = [shard for shard, damage in zip(found.shards, results, strict=True) if not damage]
    damaged = list(filter(None, results))
    if not whole:
        raise RaycapError(f"{damaged[0].where}: {damaged[0].cause}, and no other shard is whole.")
    return replace(found, shards=whole, problems=found.problems + damaged)


def _check_shard(marks: Location, shard: Shard) -> Problem | None:
    try:
        check_size(shard)
        mark = marks / shard.identity()
        if not mark.exists():
            deque(read_shard(shard, need_captions=False), maxlen=0)
            mark.write_bytes(b"")
    except DamagedShard as error:
        return as_problem(error)
    return None
