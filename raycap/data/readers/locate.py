"""Give each record of a caption table its image file, however the table spells the name.

Only files below the root are read.
"""

import contextlib
import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from raycap.config import DataConfig
from raycap.data import image_names
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, is_below
from raycap.data.readers.image_files import LinkGuard, ZippedImage
from raycap.data.readers.table import CaptionTable, is_folder_metadata
from raycap.data.samples import SPLITS, BadSample, Record, split_from_folder, split_from_name
from raycap.storage import Location

_ABSOLUTE_OR_URL = re.compile(r"/|[a-zA-Z]:/|\w+://")  # A path of another machine, or a URL.


class _Match(NamedTuple):
    file: Location
    spelled: str  # The name as it is spelled on disk.
    by_base_name: bool


class _NotFound(BadSample):
    """No file has this name."""


class _PathIndex:
    """Looks files up by their path or its ending, after normalising both with `fold`."""

    def __init__(self, files: list[Location], root: Location, fold: Callable[[str], str]) -> None:
        self.root, self.fold = root, fold
        self.by_path: dict[str, list[Location]] = {}
        self.by_end: dict[str, list[Location]] = {}
        for file in files:
            path = fold(file.uri)
            self.by_path.setdefault(path, []).append(file)
            *_, folder, name = path.rsplit("/", 2)
            for end in (name, f"{folder}/{name}"):
                self.by_end.setdefault(end, []).append(file)

    def find(self, name: str, beside: Location) -> list[Location]:
        for folder in (beside, self.root):
            scheme = folder.uri.removesuffix(folder.path)
            joined = scheme + posixpath.normpath(posixpath.join(folder.path, name))
            if exact := self.by_path.get(self.fold(joined)):
                return exact
        parts = self.fold(name).split("/")
        ending = "/" + "/".join(parts)
        near = self.by_end.get("/".join(parts[-2:]), [])
        if below := [file for file in near if self.fold(file.uri).endswith(ending)]:
            return below
        # With --images naming the very folder, the folders in the name are not below it.
        ends = (self.root / "/".join(name.split("/")[start:]) for start in range(1, len(parts)))
        return sorted(file for end in ends for file in self.by_path.get(self.fold(end.uri), []))


class _ImageFinder:
    """Resolves the image names in caption files to the files of a listing."""

    def __init__(self, listing: Listing) -> None:
        self.root = listing.root
        self.exact = _PathIndex(listing.files, self.root, str)
        self.images = [file for file in listing.visible() if has_image_extension(file.name)]
        folders = {image.parent for image in self.images}
        self.splits = {one: split_from_folder(one.relative_to(self.root)) for one in folders}
        self.known_splits = set(self.splits.values())

    @functools.cached_property
    def _any_case(self) -> _PathIndex:
        return _PathIndex(self.images, self.root, image_names.fold_case)

    @functools.cached_property
    def _any_extension(self) -> _PathIndex:
        return _PathIndex(self.images, self.root, image_names.as_id)

    @functools.cached_property
    def _by_loose_id(self) -> dict[str, list[Location]]:
        index: dict[str, list[Location]] = {}
        for image in self.images:
            index.setdefault(image_names.loose_id(image.name), []).append(image)
        return index

    def find(self, name: str, beside: Location, split: str | None) -> _Match:
        found = self.exact.find(name, beside)
        is_exact, by_base_name = True, False
        if not found and _ABSOLUTE_OR_URL.match(name):
            found = self.exact.by_end.get(posixpath.basename(name), [])
            found = [file for file in found if _same_folder(name, file)] or found
            by_base_name = bool(found)
        if not found:
            index = self._any_case if has_image_extension(name) else self._any_extension
            found = index.find(name, beside)
            is_exact = False
        if not found and (plain := _plain(name)) != name and _plain(plain) == plain:
            with contextlib.suppress(_NotFound):
                return self.find(plain, beside, split)
        file = self._only(name, found, beside, split)
        end = "/".join(file.relative_to(self.root).split("/")[-name.count("/") - 1 :])
        return _Match(file, name if is_exact else unicodedata.normalize("NFC", end), by_base_name)

    def find_loosely(self, name: str, beside: Location, split: str | None, moved: bool) -> _Match:
        """Allow for an upload's prefix on one side, and if `moved`, any folder and extension."""
        typed = _plain(name)
        base = posixpath.basename(typed)
        typed_split = split_from_folder(posixpath.dirname(typed))

        def fits(file: Location) -> bool:
            pair = base, file.name
            prefixed = sum(image_names.without_upload_prefix(one) != one for one in pair)
            if prefixed == 2 and len({image_names.as_id(one) for one in pair}) == 2:
                return False  # Two uploads of different photos with one name.
            is_held_apart = typed_split and self.splits[file.parent] not in (None, typed_split)
            return (moved or prefixed == 1) and not is_held_apart

        found = list(filter(fits, self._by_loose_id.get(image_names.loose_id(typed), [])))
        found = [file for file in found if _same_folder(typed, file)] or found
        found = [file for file in found if file.name == base] or found
        return _Match(self._only(name, found, beside, split or typed_split), name, False)

    def not_found(self, name: str) -> _NotFound:
        return _NotFound(f"the image {name} is not under {self.root}")

    def mismatch(self, record: Record, source: Location, typed: str, file: Location) -> str | None:
        """Why `file` may be another image that has the name `typed` in `source`, or else None."""
        if "/" in typed and _same_folder(typed, file):
            return None
        if split := record.entry.split:
            # Karpathy trains on COCO_val2014_1.jpg, and a val.csv may list training photos.
            expected = (None, split, split_from_name(typed))
            if split in self.known_splits and self.splits.get(file.parent) not in expected:
                return f"the image {typed} is in {split}, but was found only as {file}"
        if is_folder_metadata(source) and not is_below(file, home := source.parent):
            has_images = home in self.splits or (record.origin and is_below(source, self.root))
            if has_images:
                return f"the image {typed} is not under {home}, but was found only as {file}"
        return None

    def _only(
        self, name: str, found: list[Location], beside: Location, split: str | None
    ) -> Location:
        if not found:
            raise self.not_found(name)
        file, *others = self._likeliest(found, beside, split) if len(found) > 1 else found
        if others:
            raise BadSample(f"the image {name} could be {file} or {others[0]}")
        return file

    def _likeliest(
        self, found: list[Location], beside: Location, split: str | None
    ) -> list[Location]:
        found = [file for file in found if is_below(file, beside)] or found
        splits = {file: split_from_name(file.parent.relative_to(self.root)) for file in found}
        found = [file for file in found if split and splits[file] == split] or found
        found = [file for file in found if not image_names.is_mask_name(file.parent.name)] or found
        # Kaggle's Flickr30k holds its folder of images again, inside itself.
        copies = {file.parent / file.parent.name / file.name for file in found}
        return [file for file in found if file not in copies]


def _same_folder(typed: str, file: Location) -> bool:
    return posixpath.basename(posixpath.dirname(typed)).casefold() == file.parent.name.casefold()


def _plain(name: str) -> str:
    """Without a caption's number, a URL's escapes, or the .0 that pandas puts after a number."""
    return re.sub(r"^(\d+)\.0$", r"\1", image_names.from_url(image_names.without_number(name)))


# For each record's name: its caption file, the name as typed there, and the result of the search.
_Lookups = dict[str, tuple[Location, str, _Match | BadSample]]


def locate_images(
    table: CaptionTable,
    listing: Listing,
    zipped: dict[Location, ZippedImage],
    config: DataConfig,
    whole: bool,
) -> None:
    """Set each record's image, and drop the records that have none, or that share one.

    With `whole`, warn of unused images in every folder, not only in folders that the table uses.
    """
    finder = _ImageFinder(listing)
    found = _find_all(table, finder)
    files = [file for file, _ in found.values()]
    link_guard = LinkGuard.around(listing.root, files, config.follow_links)
    table.warnings += link_guard.warnings
    for name, (file, _) in found.items():
        try:
            link_guard.check(zipped[file].file if file in zipped else file)
            table.records[name].image = file
        except BadSample as error:
            table.drop(name, str(error))
    for name, (file, spelled) in found.items():
        other = table.records.get(spelled)
        if spelled != name and name in table.records and (not other or other.image == file):
            record = table.records.pop(name)
            record.entry.file_name = spelled  # The id stays as typed, to match references.
            table.put(record, spelled)
    _drop_shared_files(table)
    if not table.is_partial:
        _warn_unused_images(table, finder.images, set(files), whole)
    _split_by_folders(table, finder, config)
    for record in table.records.values():
        if zipped and isinstance(record.image, Location):
            record.image = zipped.get(record.image, record.image)


def _look_up(table: CaptionTable, finder: _ImageFinder) -> _Lookups:
    lookups: _Lookups = {}
    is_folder = table.file.is_dir()

    def attempt(name: str, record: Record, moved: bool | None) -> None:
        source, typed = record.origin or (table.file, name)
        beside = source if is_folder and not record.origin else source.parent
        try:
            asked = typed, beside, record.entry.split
            match = finder.find(*asked) if moved is None else finder.find_loosely(*asked, moved)
            lookups[name] = source, typed, match
        except BadSample as error:
            lookups[name] = source, typed, error.with_traceback(None)

    for name, record in table.records.items():
        if record.image is None:
            attempt(name, record, None)
    missing = [name for name, (*_, match) in lookups.items() if isinstance(match, _NotFound)]
    # Where some names are right as they stand, a namesake of a missing file is another image.
    moved = len(missing) == len(lookups)
    for name in missing:
        attempt(name, table.records[name], moved)
    if loose := [(n, found) for n in missing if isinstance(found := lookups[n][2], _Match)]:
        name, match = loose[0]
        table.warnings.append(
            f"{len(loose):,} images were found under another name, such as {name} as {match.file}."
        )
    return lookups


def _find_all(table: CaptionTable, finder: _ImageFinder) -> dict[str, tuple[Location, str]]:
    lookups = _look_up(table, finder)
    # If any image is in the folder that its row names, a base name alone is not enough.
    trust_folders = any(
        isinstance(match, _Match) and _same_folder(typed, match.file)
        for _, typed, match in lookups.values()
    )
    found, mismatches = {}, []
    for name, (source, typed, match) in lookups.items():
        if isinstance(match, BadSample):
            table.drop(name, str(match))
            continue
        record = table.records[name]
        mismatch = finder.mismatch(record, source, typed, match.file)
        if match.by_base_name and trust_folders and not _same_folder(typed, match.file):
            table.drop(name, str(finder.not_found(typed)))
        elif mismatch and record.origin:
            table.drop(name, mismatch)
        else:
            found[name] = match.file, name.removesuffix(typed) + match.spelled
            # Only warn: a single caption file may deliberately re-split a dataset.
            if mismatch:
                mismatches.append(f"{record.where}: {mismatch}")
    if mismatches:
        table.warnings.append(
            f"{len(mismatches):,} images may be the wrong ones. {mismatches[0]}. "
            "Put the folder before each such name."
        )
    return found


def _drop_shared_files(table: CaptionTable) -> None:
    claims: dict[Location, list[str]] = {}
    for name, record in table.records.items():
        if isinstance(record.image, Location):
            claims.setdefault(record.image, []).append(name)
    for file, names in claims.items():
        if len(names) == 1:
            continue
        records = [table.records[name] for name in names]
        # train/0.jpg and test/0.jpg are two pictures, and this file is only one of them.
        owner = next((name for name in names if file.uri.endswith(f"/{name}")), None)
        cause = f"{names[0]} and {names[1]} would both be the file {file}"
        if not owner and all(record.origin and record.entry.split for record in records):
            # If the files of several splits name one image, test keeps it, or else val.
            held_out = max(records, key=lambda record: SPLITS.index(str(record.entry.split)))
            owner = held_out.entry.file_name
            cause = f"{file} is also in {held_out.entry.split}"
        for name in names:
            if name != owner:
                table.drop(name, cause)


def _warn_unused_images(
    table: CaptionTable, images: list[Location], named: set[Location], whole: bool
) -> None:
    folders = {file.parent for file in named}
    unnamed = (file for file in images if file not in named and (whole or file.parent in folders))
    # With sidecar files, an image without captions has already been reported as a problem.
    reported = {problem.where for problem in table.problems}
    if rest := [file for file in unnamed if file.uri not in reported]:
        table.warnings.append(
            f"{len(rest):,} image files, such as {rest[0]}, are in no usable row and are not used."
        )


def _split_by_folders(table: CaptionTable, finder: _ImageFinder, config: DataConfig) -> None:
    unsplit = [record for record in table.records.values() if not record.entry.split]
    places = [(r, r.image.parent) for r in unsplit if isinstance(r.image, Location)]
    folders = {finder.splits.get(folder): folder for _, folder in places}
    folders.pop(None, None)
    if len(folders) < 2:
        return
    if config.split_folders:
        for record, folder in places:
            record.entry.split = finder.splits.get(folder)
        return
    names = " and ".join(folder.relative_to(finder.root) for folder in folders.values())
    table.warnings.append(
        f"The folders {names} look like splits, but data.split_folders is off, so their images "
        "are mixed and split anew."
    )
