"""The files that a folder, glob or brace pattern names, listed once."""

import fnmatch
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from braceexpand import braceexpand

from raycap.data.images import HEIF_EXTENSIONS, has_image_extension
from raycap.data.rejects import DEFAULT_LIMIT
from raycap.data.samples import parse_split, split_from_folder, split_from_name
from raycap.errors import RaycapError
from raycap.storage import Location, thread_map

_GLOB = re.compile(r"[*?\[]")
_MAX_NAMES = 1_000_000
# What macOS, git and Office hide, and the folders of a NAS, a recycle bin or a photo catalogue.
# The mark alone is not enough: @name and #topic are how downloads from social media are filed.
_LITTER = re.compile(
    r"(^|/)(\.|~\$|([@#$]|__)[^/]*"
    r"(eadir|macosx|recycle(bin)?|snapshot|thumb(nail)?|trash|transcode|tmp)s?(?![a-z])[^/]*/"
    r"|(lost\+found|System Volume Information|[^/]*\.lrdata)/)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    root: Location
    files: list[Location]
    is_folder: bool = False
    missing: list[Location] = field(default_factory=list)  # Gaps in a brace pattern.
    closed: list[str] = field(default_factory=list)  # Folders that may not be read.

    def without_litter(self) -> list[Location]:
        """The files, without those that an operating system or a NAS leaves among the user's."""
        files = [file for file in self.files if not _LITTER.search(file.relative_to(self.root))]
        # Previews of a.jpg are kept as SOMETHING/a.jpg/small.jpg.
        folders = {file.uri.rpartition("/")[0] for file in files}
        if not (named := [Location(uri) for uri in folders if has_image_extension(uri)]):
            return files
        present = set(files)
        previews = {one for one in named if one.parent.parent / one.name in present}
        return [file for file in files if file.parent not in previews]

    def visible(self) -> list[Location]:
        """The files, without litter, and without a HEIC that an image beside it was made of."""
        files = self.without_litter()
        if not (originals := {file for file in files if _is_heif(file)}):
            return files
        others = (f for f in files if has_image_extension(f.name) and f not in originals)
        converted = set(map(_without_extension, others))
        return [
            file
            for file in files
            if file not in originals or _without_extension(file) not in converted
        ]

    def folder_split(self, file: Location) -> str | None:
        """The split that the nearest folder is named after, looking up to the root."""
        folders = file.parent.relative_to(self.root.parent).split("/")
        return next(filter(None, map(parse_split, reversed(folders))), None)

    def likely_splits(self, files: list[Location]) -> list[str | None]:
        """Guess splits from folders such as train2017 and val2017, if there are at least two."""
        splits = [split_from_folder(file.parent.relative_to(self.root)) for file in files]
        return splits if len(set(splits) - {None}) > 1 else [None] * len(files)

    def splits_of(self, files: list[Location]) -> list[str | None]:
        """Each file's split, from its folder or else from its name."""
        names = [split_from_name(file.name) for file in files]
        # A lone test.tar is no test split: names count only if they give at least two splits.
        if len(set(names) - {None}) < 2:
            names = [None] * len(files)
        return [self.folder_split(file) or name for file, name in zip(files, names, strict=True)]

    @property
    def missing_share(self) -> float:
        """How much of the data is out of reach, if each such file or folder is an average one."""
        if self.closed:
            return len(self.closed) / (
                len(self.closed) + max(len({x.parent for x in self.files}), 1)
            )
        return len(self.missing) / max(len(self.missing) + len(self.files), 1)

    def check_complete(self, limit: float | None) -> list[str]:
        """Stop if more than that fraction is out of reach. Otherwise return a warning of it."""
        if self.closed:
            cause = f"There is no permission to read {_counted(self.closed)}"
        elif self.missing:
            cause = f"The numbering has gaps: there is no file {_counted(self.missing)}"
        else:
            return []
        share, allowed = self.missing_share, DEFAULT_LIMIT if limit is None else limit
        if share > allowed:
            raise RaycapError(
                f"{cause}. That is about {share:.1%} of the data, and the limit is "
                f"{allowed * 100:g}%. Mend that, or go on without it with "
                f"--set data.max_rejected={math.ceil(100 * share) / 100:g}."
            )
        return [] if self.closed else [f"{cause}."]  # Listing has told of closed folders.


def _counted(places: Sequence[object]) -> str:
    return f"{places[0]} and {len(places) - 1:,} more" if len(places) > 1 else str(places[0])


def list_files(place: Location, gaps: bool = False) -> Listing:
    """With `gaps`, a brace pattern needs only its first and its last file."""
    wildcard = re.search(r"[{*?\[]", place.uri)
    # A real name may contain { * ? or [. Check that first on a disk, and last on remote stores.
    if (not wildcard or place.is_local) and (plain := _list_literal(place)):
        return plain
    if not wildcard:
        raise RaycapError(f"{place}: no such file or folder.")
    names = expand_braces(place.uri)
    if not any(map(_GLOB.search, names)):
        exists = thread_map(Location.is_file, map(Location, names))
        matches = [[Location(n)] if found else [] for n, found in zip(names, exists, strict=True)]
    else:
        matches = _glob(names)
    if not any(matches) and (plain := _list_literal(place)):
        return plain
    missing = [name for name, found in zip(names, matches, strict=True) if not found]
    numbered = gaps and re.search(r"\{\d+\.\.\d+", place.uri)
    if missing and not (numbered and matches[0] and matches[-1]):
        raise RaycapError(f"{missing[0]}: no file has this name.")
    files = sorted({file for found in matches for file in found})
    root = Location(place.uri[: wildcard.start()]).parent
    return Listing(root, files, missing=list(map(Location, missing)))


def read_at_most(file: Location, limit: int) -> bytes | None:
    """The file, or None if it is larger. On an object store that takes one request."""
    if not file.is_local:
        content = file.read_range(0, limit + 1)
        return content if len(content) <= limit else None
    with file.open() as opened:
        return bytes(opened.read()) if opened.size() <= limit else None


def is_below(file: Location, folder: Location) -> bool:
    return file.uri.startswith(f"{folder.uri.rstrip('/')}/")


def _is_heif(file: Location) -> bool:
    return file.uri.rpartition(".")[2].lower() in HEIF_EXTENSIONS


def _without_extension(file: Location) -> str:
    return file.uri.rpartition(".")[0]


def _list_literal(place: Location) -> Listing | None:
    if place.is_dir():
        closed: list[str] = []
        files = _without_runs(place, place.files(closed))
        closed = [x for x in closed if not _LITTER.search(f"{x.removeprefix(place.path)}/")]
        return Listing(place, files, is_folder=True, closed=closed)
    return Listing(place.parent, [place]) if place.exists() else None


def _without_runs(root: Location, files: list[Location]) -> list[Location]:
    """Leave out the runs and the cache that `raycap run .` writes inside the dataset."""
    storages = {file.parent.parent for file in files if file.name == ".lock"}
    if not (inside := [place for place in storages if f"{place}/".startswith(f"{root}/")]):
        return files
    runs = [file.parent for file in files if file.name == "run.json"]
    caches = [storage / "cache" for storage in inside]
    ours = tuple(f"{f}/" for f in runs + caches if f.parent in inside)
    return [file for file in files if not file.uri.startswith(ours)]


def expand_braces(pattern: str) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(pattern), _MAX_NAMES + 1))
    except ValueError:
        raise RaycapError(f"{pattern}: its braces do not pair up.") from None
    if len(names) > _MAX_NAMES:
        raise RaycapError(f"{pattern}: stands for over {_MAX_NAMES:,} names. Name their folder.")
    return names


def _glob(names: list[str]) -> list[list[Location]]:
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
