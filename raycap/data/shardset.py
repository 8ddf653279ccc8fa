"""Finding shards by folder, glob or brace pattern, and the manifest that lists ingested ones."""

import fnmatch
import re
from dataclasses import asdict, dataclass, field

from braceexpand import braceexpand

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
    root, files = expand(place)
    tars = [file for file in files if _is_shard(file)]
    if not tars and not place.exists():
        raise RaycapError(f"{place}: matches no shard ({', '.join(_ENDINGS)}).")
    return ShardSet(_with_splits(tars, root)) if tars else None


def expand(place: Location) -> tuple[Location, list[Location]]:
    """The files that a file, folder, glob or brace pattern names, and the folder above them."""
    if place.exists():
        return (place, place.files()) if place.is_dir() else (place.parent, [place])
    if not (first := re.search(r"[{*?\[]", place.uri)):
        raise RaycapError(f"{place}: no such file or folder.")
    try:
        names = list(braceexpand(place.uri))
    except ValueError:
        raise RaycapError(f"{place}: its braces do not pair up.") from None
    found: set[Location] = set()
    for name in names:
        if wildcard := _GLOB.search(name):
            below = Location(name[: wildcard.start()]).parent.files()
            matches = [file for file in below if _matches(file.uri, name)]
        else:
            matches = [file for file in [Location(name)] if file.is_file()]
        if not matches:
            raise RaycapError(f"{name}: no file has this name.")
        found.update(matches)
    return Location(place.uri[: first.start()]).parent, sorted(found)


def _is_shard(file: Location) -> bool:
    return file.name.lower().endswith(_ENDINGS) and not file.name.startswith(".")


def _with_splits(files: list[Location], root: Location) -> list[Shard]:
    """The nearest folder with a split's name, up to `root`, gives the split; or else the name."""
    folders = [_last_split(file.parent.relative_to(root.parent).split("/")) for file in files]
    names = [_last_split(re.split(r"[\W\d_]+", file.name)) for file in files]
    # A lone test.tar is somebody's trial. Names state splits only where they tell several apart.
    if len(set(names) - {None}) < 2:
        names = [None] * len(files)
    return [Shard(f, folder or name) for f, folder, name in zip(files, folders, names, strict=True)]


def _last_split(words: list[str]) -> str | None:
    return next(filter(None, map(split_named, reversed(words))), None)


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
