"""Finding shards by folder, glob or brace pattern, and the manifest that lists ingested ones."""

import contextlib
import itertools
import posixpath
from dataclasses import asdict, dataclass, field, replace

from raycap.config import DataConfig
from raycap.data.listing import Listing, list_files
from raycap.data.rejects import Account
from raycap.data.samples import Problem, Sample
from raycap.data.shards.sample_texts import rival_warning
from raycap.data.shards.shard import Shard, read_shard
from raycap.data.shards.tars import DamagedShard, is_tar
from raycap.errors import RaycapError
from raycap.storage import Location

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
# Present while shards are being written. It also tells an interrupted ingest from a user's files.
UNFINISHED = "ingest-unfinished"
ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MANIFEST_FORMAT = "raycap-shards"


@dataclass
class ShardSet:
    """Shards, and what was rejected or doubtful when they were written."""

    shards: list[Shard]
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    account: Account | None = None  # Of the caption file that they were written from.


def find_shards(data: str) -> ShardSet | None:
    """The shards that `data` names, or None if it names something else."""
    place = Location.of(data)
    return shards_in(list_files(place, gaps=True), DataConfig())


def expand(place: Location) -> tuple[Location, list[Location]]:
    """The files that a file, folder, glob or brace pattern names, and the folder above them."""
    listing = list_files(place)
    return listing.root, listing.files


def shards_in(listing: Listing, config: DataConfig) -> ShardSet | None:
    root = listing.root
    if listing.is_folder and root / MANIFEST in listing.files and has_manifest(root):
        return _as_configured(read_manifest(root), config)
    if listing.is_folder and root / UNFINISHED in listing.files:
        raise RaycapError(f"{root}: its ingest did not finish. Run `raycap ingest` again.")
    tars = [file for file in listing.files if _has_shard_name(file)]
    if not tars and not listing.is_folder:
        named = config.format == "webdataset" or is_tar(listing.files[0].read_range(0, 512))
        tars = listing.files if named else []
    if not tars:
        return None
    shards = list(map(Shard, tars, listing.splits_of(tars)))
    warnings = listing.gap_warnings() + _split_warnings(shards, listing)
    found = _as_configured(ShardSet(shards, warnings=warnings), config)
    if _keys_restart(found.shards) if config.prefix_keys is None else config.prefix_keys:
        found.shards = _prefixed(found.shards)
    return found


def _split_warnings(shards: list[Shard], listing: Listing) -> list[str]:
    """Such folders are not taken for splits, which would change what stored runs held out."""
    likely = listing.likely_splits([shard.location for shard in shards])
    return [
        f"{shard.location.parent} looks like a split, but its name states none, so its samples "
        f"are split anew unless they have a `split` field. To keep them apart, rename it {split}, "
        "and the other splits' folders likewise."
        for shard, split in zip(shards, likely, strict=True)
        if split and not shard.split
    ][:1]


def rival_warnings(shards: list[Shard]) -> list[str]:
    """Of the first among the first samples of other tools' shards that has rival captions."""
    return [
        rival_warning(f"{shard.location}: {sample.key}", sample.rival)
        for shard in shards
        if not shard.sha256
        for sample in _first_samples(shard)
        if sample.rival
    ][:1]


def _has_shard_name(file: Location) -> bool:
    return file.name.lower().endswith(ENDINGS) and not file.name.startswith(".")


def _as_configured(found: ShardSet, config: DataConfig) -> ShardSet:
    fields, split = tuple(config.caption_column or ()), config.split_column or "split"
    found.shards = [replace(s, caption_fields=fields, split_field=split) for s in found.shards]
    return found


def _keys_restart(shards: list[Shard]) -> bool:
    """Whether the first two shards of a split begin with some of the same names."""
    for split in dict.fromkeys(shard.split for shard in shards):
        if len(pair := [shard for shard in shards if shard.split == split][:2]) == 2:
            first, second = map(_first_names, pair)
            return bool(first & second)
    return False


def _first_names(shard: Shard) -> set[str]:
    return {sample.entry.file_name for sample in _first_samples(shard)}


def _first_samples(shard: Shard) -> list[Sample]:
    # A few, since a download that failed leaves its key out.
    with contextlib.suppress(DamagedShard):
        items = itertools.islice(read_shard(shard, need_captions=False), 8)
        return [item for item in items if isinstance(item, Sample)]
    return []


def _prefixed(shards: list[Shard]) -> list[Shard]:
    above = posixpath.commonprefix([shard.location.uri for shard in shards]).rpartition("/")[0]
    return [replace(s, prefix=f"{s.location.relative_to(Location(above))}/") for s in shards]


def has_manifest(folder: Location) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    content = (folder / MANIFEST).read_json()
    return isinstance(content, dict) and content.get("format") == _MANIFEST_FORMAT


def read_manifest(folder: Location) -> ShardSet:
    manifest = (folder / MANIFEST).read_versioned(MANIFEST_VERSION)
    try:
        shards = [_listed_shard(folder, row) for row in manifest["shards"]]
        problems = [Problem(**row) for row in manifest["problems"]]
        account = Account(**manifest["account"]) if manifest.get("account") else None
    except (KeyError, TypeError, AttributeError) as error:
        raise RaycapError(f"{folder / MANIFEST}: damaged ({error!r}). Ingest again.") from error
    return ShardSet(shards, problems, list(manifest.get("warnings", [])), account)


def _listed_shard(folder: Location, row: dict) -> Shard:
    if ".." in row["path"].split("/"):
        raise RaycapError(f"{folder / MANIFEST}: {row['path']} leaves its folder. Ingest again.")
    return Shard(folder / row["path"], row["split"], row["samples"], row["sha256"], row["bytes"])


def check_size(shard: Shard) -> None:
    """Catch a missing or cut shard without reading it."""
    size = shard.location.info().size
    if size is None:
        raise DamagedShard(shard.location, "the file is missing")
    if shard.size is not None and size != shard.size:
        cause = f"it has {size:,} bytes and the manifest says {shard.size:,}"
        raise DamagedShard(shard.location, cause)


def write_manifest(folder: Location, found: ShardSet, source: str) -> None:
    rows = [
        {
            "path": shard.location.relative_to(folder),
            "split": shard.split,
            "samples": shard.samples,
            "bytes": shard.size,
            "sha256": shard.sha256,
        }
        for shard in found.shards
    ]
    (folder / MANIFEST).write_json(
        {
            "format": _MANIFEST_FORMAT,
            "format_version": MANIFEST_VERSION,
            "source": source,
            "shards": rows,
            "problems": [asdict(problem) for problem in found.problems],
            "warnings": found.warnings,
            "account": found.account and asdict(found.account),
        }
    )
