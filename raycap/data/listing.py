"""The files that a folder, glob or brace pattern names, listed once."""

import fnmatch
import itertools
import re
from dataclasses import dataclass, field

from braceexpand import braceexpand

from raycap.data.samples import split_in, split_named, split_of_folder
from raycap.errors import RaycapError
from raycap.storage import Location, each

_GLOB = re.compile(r"[*?\[]")
_MOST_NAMES = 1_000_000


@dataclass(frozen=True)
class Listing:
    root: Location
    files: list[Location]
    is_folder: bool = False
    missing: list[Location] = field(default_factory=list)  # Gaps in a brace pattern.

    def visible(self) -> list[Location]:
        """Without what macOS, git, Jupyter and the like leave in a folder."""
        litter = re.compile(r"(^|/)(\.|__MACOSX/|~\$)")
        return [file for file in self.files if not litter.search(file.relative_to(self.root))]

    def folder_split(self, file: Location) -> str | None:
        """That of the nearest folder with a split's name, up to the root."""
        folders = file.parent.relative_to(self.root.parent).split("/")
        return next(filter(None, map(split_named, reversed(folders))), None)

    def likely_splits(self, files: list[Location]) -> list[str | None]:
        """By folders such as train2017 and val2017, if those tell several apart."""
        splits = [split_of_folder(file.parent.relative_to(self.root)) for file in files]
        return splits if len(set(splits) - {None}) > 1 else [None] * len(files)

    def splits_of(self, files: list[Location]) -> list[str | None]:
        """By their folders, or else their names."""
        names = [split_in(file.name) for file in files]
        # A lone test.tar is somebody's trial. Names state splits only if they tell several apart.
        if len(set(names) - {None}) < 2:
            names = [None] * len(files)
        return [self.folder_split(file) or name for file, name in zip(files, names, strict=True)]

    def gap_warnings(self) -> list[str]:
        return [
            f"The numbering has gaps: {len(self.missing):,} of the pattern's files, "
            f"such as {file}, do not exist."
            for file in self.missing[:1]
        ]


def list_files(place: Location, gaps: bool = False) -> Listing:
    """With `gaps`, a brace pattern needs only its first and its last file."""
    first = re.search(r"[{*?\[]", place.uri)
    # A name may hold such signs. Asking costs nothing on a disk, and elsewhere comes last.
    if (not first or place.is_local) and (plain := _plain(place)):
        return plain
    if not first:
        raise RaycapError(f"{place}: no such file or folder.")
    names = _names(place)
    if not any(map(_GLOB.search, names)):
        exists = each(Location.is_file, map(Location, names))
        matches = [[Location(name)] * found for name, found in zip(names, exists, strict=True)]
    else:
        matches = _globbed(names)
    if not any(matches) and (plain := _plain(place)):
        return plain
    missing = [name for name, found in zip(names, matches, strict=True) if not found]
    numbered = gaps and re.search(r"\{\d+\.\.\d+", place.uri)
    if missing and not (numbered and matches[0] and matches[-1]):
        raise RaycapError(f"{missing[0]}: no file has this name.")
    files = sorted({file for found in matches for file in found})
    root = Location(place.uri[: first.start()]).parent
    return Listing(root, files, missing=list(map(Location, missing)))


def read_at_most(file: Location, limit: int) -> bytes | None:
    """The file, or None if it is larger. On an object store that takes one request."""
    if not file.is_local:
        content = file.read_range(0, limit + 1)
        return content if len(content) <= limit else None
    with file.open() as opened:
        return bytes(opened.read()) if opened.size() <= limit else None


def _plain(place: Location) -> Listing | None:
    if place.is_dir():
        return Listing(place, _without_runs(place, place.files()), is_folder=True)
    return Listing(place.parent, [place]) if place.exists() else None


def _without_runs(root: Location, files: list[Location]) -> list[Location]:
    """`raycap run .` puts its runs and their cache inside the dataset."""
    storages = {file.parent.parent for file in files if file.name == ".lock"}
    if not (inside := [place for place in storages if f"{place}/".startswith(f"{root}/")]):
        return files
    runs = [file.parent for file in files if file.name == "run.json"]
    caches = [storage / "cache" for storage in inside]
    ours = tuple(f"{f}/" for f in runs + caches if f.parent in inside)
    return [file for file in files if not file.uri.startswith(ours)]


def _names(place: Location) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(place.uri), _MOST_NAMES + 1))
    except ValueError:
        raise RaycapError(f"{place}: its braces do not pair up.") from None
    if len(names) > _MOST_NAMES:
        raise RaycapError(f"{place}: stands for over {_MOST_NAMES:,} names. Name their folder.")
    return names


def _globbed(names: list[str]) -> list[list[Location]]:
    folders = [Location(_GLOB.split(name)[0]).parent for name in names]
    below = {folder: folder.files() for folder in set(folders)}
    return [
        [file for file in below[folder] if _matches(file.uri, name)]
        for name, folder in zip(names, folders, strict=True)
    ]


def _matches(uri: str, pattern: str) -> bool:
    # fnmatch lets * cross folders, which only ** should.
    same_depth = "**" in pattern or uri.count("/") == pattern.count("/")
    forms = (pattern, pattern.replace("**/", ""))
    return same_depth and any(fnmatch.fnmatchcase(uri, form) for form in forms)
