"""The one resolver of image names: which file or reference a table's row means.

A name is looked up under spellings from strict to loose, and the first that fits decides. Other
folders, extensions and prefixes count only if no name of the table is right as it stands: otherwise
a namesake of a missing image is another image.
"""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

from raycap.data.image_names import (
    as_id,
    fold_case,
    is_mask_name,
    plain_name,
    without_upload_prefix,
)
from raycap.data.images import has_image_extension
from raycap.data.samples import split_from_folder, split_from_name

_ELSEWHERE = re.compile(r"\w+://[^/]*|[a-zA-Z]:/|/")  # A URL, or a path of any machine.
_ENDING = re.compile(r"(?:.*[_ -])?[^\W\d_]*0*([0-9]+)")  # As in img_042, but not in a hash.
# A folder of such a name says nothing of what its pictures show.
_ANY_IMAGES = re.compile(
    r"(^|[\W\d_])(image|img|photo|pic|picture|file|data|dataset|media|upload|download|jpe?g|png)s?"
    r"($|[\W\d_])"
)
_UNIQUE_DIGITS = 6  # A shorter number may begin anew in each folder.
_MAX_FOLDERS = 16  # Of those nearest to the file.
_MAX_SCANNED = 8


class Wanted(NamedTuple):
    name: str
    beside: str | None = None  # The folder of its caption file, where it is sought first.
    split: str | None = None


class Match(NamedTuple):
    images: list[int]  # Places among the known images: none, one, or several that fit equally.
    is_loose: bool = False  # More differs than the spelling and the outer folders.


class _Name(NamedTuple):
    text: str
    folders: tuple[str, ...]
    base: str  # As typed.
    stem: str
    extension: str  # Empty for an id.
    is_from_elsewhere: bool

    @classmethod
    def of(cls, text: str) -> Self:
        text = text.replace("\\", "/")
        plain = plain_name(text)
        start = _ELSEWHERE.match(plain)
        folder, _, name = plain[start.end() if start else 0 :].rpartition("/")
        stem, _, extension = name.rpartition(".") if has_image_extension(name) else (name, "", "")
        base = text.rpartition("/")[2]
        return cls(text, _folders(folder), base, stem, extension.lower(), bool(start))


class _Known(NamedTuple):
    image: int
    name: _Name
    is_id: bool = False


@functools.lru_cache(maxsize=4096)
def _folders(path: str) -> tuple[str, ...]:
    names = fold_case(posixpath.normpath(path)).split("/")
    return tuple(name for name in names if name not in ("", ".", ".."))[-_MAX_FOLDERS:]


def _any_case(name: _Name) -> str | None:
    return f"{fold_case(name.stem)}.{name.extension}" if name.extension else None


def _id(name: _Name) -> str:
    return as_id(name.stem)


def _unspaced(name: _Name) -> str:
    return _id(name).replace(" ", "_").replace("+", "_")


def _uploaded(name: _Name) -> str | None:
    original = without_upload_prefix(name.stem)
    return _unspaced(name._replace(stem=original)) if original != name.stem else None


def _ending(name: _Name) -> str | None:
    found = _ENDING.fullmatch(name.stem[-300:])
    return found[1] if found else None


def _bare_id(name: _Name) -> str | None:
    return None if name.extension else _id(name)


_Key = Callable[[_Name], str | None]
_BASE, _STEM = attrgetter("base"), attrgetter("stem")
# The key of the wanted name, and that of the known one. A prefix may be on one side only: img_1
# may be 1, but is never photo_1.
_SPELLINGS: list[tuple[_Key, _Key]] = [
    (_BASE, _BASE),
    (_any_case, _any_case),
    (_STEM, _STEM),
    (_id, _id),
]
_UPLOADS: list[tuple[_Key, _Key]] = [(_uploaded, _unspaced), (_unspaced, _uploaded)]
_LOOSE: list[tuple[_Key, _Key]] = [(_unspaced, _unspaced), (_bare_id, _ending), (_ending, _bare_id)]


class Resolver:
    """Knows `images` by their paths below `root`.

    `ids` are other names for them, by their places. `others` follow them in those places, and are
    found only by their exact file names.
    """

    def __init__(
        self,
        images: Sequence[str],
        root: str = "",
        ids: Iterable[tuple[int, str]] = (),
        others: Sequence[str] = (),
    ) -> None:
        self._root, self._count = root.rstrip("/"), len(images)
        self._paths, self._ids = [*images, *others], ids
        self._by_path = {path: place for place, path in enumerate(self._paths)} if root else {}
        self._indexes: dict[_Key, dict[str, list[_Known]]] = {}
        self._by_folders: dict[int, dict[tuple[str, ...], list[_Known]]] = {}

    def resolve(self, wanted: Sequence[Wanted]) -> list[Match]:
        matches = [self._at_path(one) or self._find(one, loosely=False) for one in wanted]
        if not any(match.images for match in matches):
            matches = [self._find(one, loosely=True) for one in wanted]
        agree = list(map(self._is_in_named_folder, wanted, matches))
        if not any(agree):
            return matches
        # Where some images are in the folders that their rows name, the others would be too.
        return [Match([]) if a is False else m for a, m in zip(agree, matches, strict=True)]

    def _at_path(self, wanted: Wanted) -> Match | None:
        for folder in (wanted.beside, self._root) if wanted.beside else ():
            path = wanted.name if _ELSEWHERE.match(wanted.name) else f"{folder}/{wanted.name}"
            if "/." in path:
                scheme, mark, rest = path.rpartition("://")
                path = scheme + mark + posixpath.normpath(rest)
            if path in self._by_path:
                return Match([self._by_path[path]])
        return None

    def _is_in_named_folder(self, wanted: Wanted, match: Match) -> bool | None:
        """None if either side has no folder."""
        if not (match.images and "/" in wanted.name):
            return None
        named = _Name.of(wanted.name).folders[-1:]
        actual = _Name.of(self._paths[match.images[0]]).folders[-1:]
        return named == actual if named and actual else None

    @functools.cached_property
    def _known(self) -> list[_Known]:
        names = (_Name.of(self._below_root(path)) for path in self._paths)
        known = [_Known(place, name) for place, name in enumerate(names)]
        return known + [_Known(place, _Name.of(text), True) for place, text in self._ids]

    @functools.cached_property
    def _known_folders(self) -> set[tuple[str, ...]]:
        """The folders that hold images, each under every ending of its path."""
        paths = {one.name.folders for one in self._known[: self._count]}
        return {path[start:] for path in paths for start in range(len(path))}

    def _below_root(self, path: str) -> str:
        return path.removeprefix(f"{self._root}/") if self._by_path else path

    def _index(self, key_of: _Key) -> dict[str, list[_Known]]:
        if key_of not in self._indexes:
            index = self._indexes[key_of] = defaultdict(list)
            for one in self._known:
                is_indexed = not one.is_id if key_of is _BASE else one.image < self._count
                if is_indexed and (key := key_of(one.name)):
                    index[key].append(one)
        return self._indexes[key_of]

    def _find(self, wanted: Wanted, loosely: bool) -> Match:
        name = _Name.of(wanted.name)
        beside = _folders(self._below_root(f"{wanted.beside}/")) if wanted.beside else ()
        for spelling in (*_SPELLINGS, *_UPLOADS, *(_LOOSE if loosely else ())):
            key_of, known_key_of = spelling
            if not (key := key_of(name)) or not (alike := self._index(known_key_of).get(key)):
                continue
            is_loose = loosely or spelling in _UPLOADS
            found = self._nearest(alike, beside, name.folders)
            if name.extension and key_of not in (_BASE, _any_case):
                # 1.png is neither the id 1, nor the 1.jpg that may be its photo or its mask.
                found = [x for x in found if not x.is_id]
                found = [x for x in found if is_loose or x.name.extension in ("", name.extension)]
            if found := [x for x in found if self._folders_fit(name, x.name, is_loose)]:
                best = self._likeliest(found, name, beside, wanted) if found[1:] else found
                is_padded = key_of is _id and bool(name.extension)
                return Match(list(dict.fromkeys(one.image for one in best)), is_loose or is_padded)
        return Match([])

    def _nearest(
        self, alike: list[_Known], beside: tuple[str, ...], folders: tuple[str, ...]
    ) -> list[_Known]:
        """Thousands of folders may have a 1.jpg, and to compare with each takes quadratic time."""
        if len(alike) <= _MAX_SCANNED:
            return alike
        if id(alike) not in self._by_folders:
            index = self._by_folders[id(alike)] = defaultdict(list)
            for one in alike:
                for start in range(max(len(one.name.folders), 1)):
                    index[one.name.folders[start:]].append(one)
        endings, path = self._by_folders[id(alike)], beside + folders
        nearest = next(filter(None, (endings.get(path[at:]) for at in range(len(path)))), None)
        return nearest or (endings.get((), []) if folders else alike)

    def _folders_fit(self, name: _Name, known: _Name, is_loose: bool) -> bool:
        """Whether one path ends with the other, or else the image has surely only been moved."""
        shared = _shared_folders(name, known)
        if shared == len(name.folders):
            return True
        if name.folders[-shared - 1 :] in self._known_folders:
            return False  # That folder is here, and lacks the image.
        if shared == len(known.folders):
            return True
        if not (is_loose or name.is_from_elsewhere):
            return False
        named, actual = name.folders[-shared - 1], known.folders[-shared - 1]
        is_unique = len(re.sub(r"\D", "", name.stem).lstrip("0")) >= _UNIQUE_DIGITS
        if name.is_from_elsewhere and is_unique:
            return True
        # Another machine's outer folders, such as /home/dev, are no splits.
        paths = (
            named if name.is_from_elsewhere else "/".join(name.folders),
            "/".join(known.folders),
        )
        if len(set(map(split_from_folder, paths)) - {None}) > 1 or is_mask_name(actual):
            return False
        if is_unique or _uploaded(name) or _ANY_IMAGES.search(f"{named}/{actual}"):
            return True
        is_counted = name.stem[-1:].isdecimal() or len(name.stem) < 3
        is_only_folder = len(self._known_folders) == len(known.folders)
        is_sure = not is_counted or (name.is_from_elsewhere and (shared > 0 or is_only_folder))
        return is_sure and name.extension in ("", known.extension)

    def _likeliest(
        self, found: list[_Known], name: _Name, beside: tuple[str, ...], wanted: Wanted
    ) -> list[_Known]:
        def rank(one: _Known) -> tuple[int, ...]:
            folders = one.name.folders
            is_path = bool(wanted.beside or name.extension)  # An id is as good in any folder.
            return (
                _shared_folders(name, one.name),
                is_path and folders == beside + name.folders,
                is_path and folders == name.folders,
                one.image < self._count,
                bool(name.folders) and f"/{one.name.text}".endswith(f"/{name.text}"),
                folders[: len(beside)] == beside,
                bool(wanted.split) and split_from_name("/".join(folders)) == wanted.split,
                not (folders and is_mask_name(folders[-1])),
            )

        ranks = list(map(rank, found))
        best = max(ranks)
        found = [one for one, own in zip(found, ranks, strict=True) if own == best]
        # Kaggle's Flickr30k holds its folder of images again, inside itself.
        outer = {self._paths[one.image].rpartition("/")[0] for one in found}
        copies = {f"{folder}/{posixpath.basename(folder)}" for folder in outer}
        return [one for one in found if self._paths[one.image].rpartition("/")[0] not in copies]


def _shared_folders(one: _Name, other: _Name) -> int:
    return len(posixpath.commonprefix([one.folders[::-1], other.folders[::-1]]))
