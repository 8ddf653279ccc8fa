"""Finding shards by folder, glob or brace pattern, and the manifest that lists ingested ones."""

import fnmatch
import re
from dataclasses import asdict, dataclass, field

from braceexpand import UnbalancedBracesError, braceexpand

from raycap.data.samples import Problem, split_named
from raycap.data.shards import Shard
from raycap.data.tars import DamagedShard
from raycap.errors import RaycapError
from raycap.storage import Location

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
# Present while shards are being written. It also tells an interrupted ingest from a user's files.
UNFINISHED = "ingest-unfinished"
_MANIFEST_FORMAT = "raycap-shards"
_ENDINGS = (".tar", ".tar.gz", ".tgz")
_GLOB = re.compile(r"[*?\[]")


@dataclass
class ShardSet:
    """Shards, and what was rejected or doubtful when they were written."""

    shards: list[Shard]
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_shards(data: str) -> ShardSet | None:
    """The shards that `data` names, or None if it names something else."""
    place = Location.of(data)
    if place.is_dir():
        if has_manifest(place):
            return read_manifest(place)
        if (place / UNFINISHED).exists():
            raise RaycapError(f"{place}: its ingest did not finish. Run `raycap ingest` again.")
        files = [file for file in place.files() if _is_shard(file) and not _cached(file, place)]
        return ShardSet([_in_folder(file, place) for file in files]) if files else None
    if place.is_file():
        return ShardSet([_in_folder(place, place.parent)]) if _is_shard(place) else None
    if "{" not in place.uri and not _GLOB.search(place.uri):
        raise RaycapError(f"{place}: no such file or folder.")
    return ShardSet([_in_folder(file, file.parent) for file in _expand(place.uri)])


def _is_shard(file: Location) -> bool:
    return file.name.lower().endswith(_ENDINGS) and not file.name.startswith(".")


def _cached(file: Location, root: Location) -> bool:
    """A run that is stored inside the dataset's folder must not turn it into a folder of shards."""
    return "/cache/shards/" in f"/{file.relative_to(root)}"


def _in_folder(file: Location, root: Location) -> Shard:
    """The nearest folder with a split's name, up to `root`, gives the split."""
    folders = reversed(file.parent.relative_to(root.parent).split("/"))
    return Shard(file, next(filter(None, map(split_named, folders)), None))


def _expand(pattern: str) -> list[Location]:
    try:
        names = list(braceexpand(pattern))
    except UnbalancedBracesError:
        raise RaycapError(f"{pattern}: its braces do not pair up.") from None
    found: set[Location] = set()
    for name in names:
        if wildcard := _GLOB.search(name):
            root = Location(name[: wildcard.start()]).parent
            matches = [file for file in root.files() if _matches(file.uri, name)]
        else:
            matches = [file for file in [Location(name)] if file.is_file()]
        if not any(map(_is_shard, matches)):
            raise RaycapError(f"{name}: no shard ({', '.join(_ENDINGS)}) has this name.")
        found.update(filter(_is_shard, matches))
    return sorted(found)


def _matches(uri: str, pattern: str) -> bool:
    # fnmatch lets * cross folders, which only ** should.
    same_depth = "**" in pattern or uri.count("/") == pattern.count("/")
    forms = (pattern, pattern.replace("**/", ""))
    return same_depth and any(fnmatch.fnmatchcase(uri, form) for form in forms)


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
    except (KeyError, TypeError) as error:
        raise RaycapError(f"{folder / MANIFEST}: damaged ({error!r}). Ingest again.") from error
    return ShardSet(shards, problems, list(manifest.get("warnings", [])))


def _listed_shard(folder: Location, row: dict) -> Shard:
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
        }
    )
