"""Find the image file of each record in a caption table. Only files below the root are read."""

import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import SPLITS, BadSample, Record, split_from_folder, split_from_name
from raycap.data.sources.formats.merge import is_metadata
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.links import LinkGuard
from raycap.storage import Location

_ABSOLUTE_OR_URL = re.compile(r"/|[a-zA-Z]:/|\w+://")  # A path of another machine, or a URL.


class _Match(NamedTuple):
    file: Location
    spelled: str  # The name as it is spelled on disk.
    by_base_name: bool


class _PathIndex:
    """Looks files up by their path or its ending, after normalising both with `fold`."""

    def __init__(self, files: list[Location], root: Location, fold: Callable[[str], str]) -> None:
        self.root, self.fold = root, fold
        self.by_path: dict[str, list[Location]] = {}
        self.by_end: dict[str, list[Location]] = {}
        for file in files:
            self.by_path.setdefault(path := fold(file.uri), []).append(file)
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
        ending, near = "/" + "/".join(parts), self.by_end.get("/".join(parts[-2:]), [])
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
        return _PathIndex(self.images, self.root, _fold_case)

    @functools.cached_property
    def _any_extension(self) -> _PathIndex:
        return _PathIndex(self.images, self.root, _as_id)

    def find(self, name: str, beside: Location, split: str | None) -> _Match:
        found, spelled, by_base_name = self.exact.find(name, beside), True, False
        if not found and _ABSOLUTE_OR_URL.match(name):
            found = self.exact.by_end.get(posixpath.basename(name), [])
            found = [file for file in found if _same_folder(name, file)] or found
            by_base_name = bool(found)
        if not found:
            index = self._any_case if has_image_extension(name) else self._any_extension
            found, spelled = index.find(name, beside), False
        if not found:
            raise self.not_found(name)
        file, *others = self._likeliest(found, beside, split) if found[1:] else found
        if others:
            raise BadSample(f"the image {name} could be {file} or {others[0]}")
        end = "/".join(file.relative_to(self.root).split("/")[-name.count("/") - 1 :])
        return _Match(file, name if spelled else unicodedata.normalize("NFC", end), by_base_name)

    def not_found(self, name: str) -> BadSample:
        return BadSample(f"the image {name} is not under {self.root}")

    def mismatch(self, record: Record, source: Location, typed: str, file: Location) -> str | None:
        """Why `file` may be another image that has the name `typed` in `source`, or else None."""
        if "/" in typed and _same_folder(typed, file):
            return None
        split, found_in = record.entry.split, self.splits.get(file.parent)
        # Karpathy trains on COCO_val2014_1.jpg, and people take val.csv from their train folder.
        expected = (None, split, split_from_name(typed))
        if split and split in self.known_splits and found_in not in expected:
            return f"the image {typed} is in {split}, but was found only as {file}"
        home = source.parent
        has_own = home in self.splits or (record.origin and _is_below(source, self.root))
        if is_metadata(source) and has_own and not _is_below(file, home):
            return f"the image {typed} is not under {home}, but was found only as {file}"
        return None

    def _likeliest(
        self, found: list[Location], beside: Location, split: str | None
    ) -> list[Location]:
        found = [file for file in found if _is_below(file, beside)] or found
        splits = {file: split_from_name(file.parent.relative_to(self.root)) for file in found}
        found = [file for file in found if split and splits[file] == split] or found
        # Kaggle's Flickr30k holds its folder of images again, inside itself.
        copies = {file.parent / file.parent.name / file.name for file in found}
        return [file for file in found if file not in copies]


def locate_images(table: CaptionTable, listing: Listing, follow_links: bool, whole: bool) -> None:
    """Set each record's image, and drop the records that have no file of their own.

    With `whole`, warn of unused images in every folder, not only in folders that the table uses.
    """
    finder = _ImageFinder(listing)
    found = _find_all(table, finder)
    files = [file for file, _ in found.values()]
    bounds = LinkGuard.around(listing.root, files, follow_links)
    table.warnings += bounds.warnings
    for name, (file, _) in found.items():
        try:
            bounds.check(file)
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
    _warn_unused_images(table, finder.images, set(files), whole)
    _warn_split_folders(table, finder)


def _find_all(table: CaptionTable, finder: _ImageFinder) -> dict[str, tuple[Location, str]]:
    rows: list[tuple[str, Location, str, _Match | BadSample]] = []
    is_folder, trust_folders = table.file.is_dir(), False
    for name, record in table.records.items():
        if record.image is not None:
            continue
        source, typed = record.origin or (table.file, name)
        beside = source if is_folder and not record.origin else source.parent
        try:
            located = finder.find(typed, beside, record.entry.split)
            rows.append((name, source, typed, located))
            # If any image is in the folder that its row names, a base name alone is not enough.
            trust_folders |= _same_folder(typed, located.file)
        except BadSample as error:
            rows.append((name, source, typed, error))
    found, mismatches = {}, []
    for name, source, typed, match in rows:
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
            mismatches += [f"{record.where}: {mismatch}"] if mismatch else []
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
            owner, cause = held_out.entry.file_name, f"{file} is also in {held_out.entry.split}"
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


def _warn_split_folders(table: CaptionTable, finder: _ImageFinder) -> None:
    """Only warn: using the folders as splits would change what existing runs held out."""
    images = (record.image for record in table.records.values() if not record.entry.split)
    folders = {finder.splits.get(i.parent): i.parent for i in images if isinstance(i, Location)}
    folders.pop(None, None)
    if len(folders) > 1:
        names = " and ".join(folder.relative_to(finder.root) for folder in folders.values())
        table.warnings.append(
            f"The folders {names} look like splits, but the captions state none, so their images "
            "are mixed and split anew. To keep them apart, give each row a `split`."
        )


def _same_folder(typed: str, file: Location) -> bool:
    return posixpath.basename(posixpath.dirname(typed)).casefold() == file.parent.name.casefold()


def _is_below(file: Location, folder: Location) -> bool:
    return file.uri.startswith(f"{folder}/")


def _fold_case(path: str) -> str:
    """macOS decomposes accents in names, and it and Windows ignore case."""
    return unicodedata.normalize("NFKC", path).casefold()


def _as_id(path: str) -> str:
    """Drop the extension, COCO's prefix and leading zeros: COCO_val2014_0042.jpg becomes 42."""
    folder, slash, name = _fold_case(path).rpartition("/")
    stem = name.rpartition(".")[0] if has_image_extension(name) else name
    return folder + slash + re.sub(r"^(coco_[a-z]+\d{4}_)?0*(?=\d+$)", "", stem)
