"""Joining a caption table to its image files. Only files found below the root are ever read."""

import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import SPLITS, BadSample, Record, split_in
from raycap.data.sources.formats.table import CaptionTable
from raycap.data.sources.links import Bounds
from raycap.data.sources.misplaced import Folders, agrees
from raycap.storage import Location

_ELSEWHERE = re.compile(r"/|[a-zA-Z]:/|\w+://")  # A path of another machine, or a URL.


class _Match(NamedTuple):
    file: Location
    spelled: str  # The name as it is rightly spelled.
    by_base_name: bool


class _Index:
    """Files by the ends of their paths, compared under `fold`."""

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
            if exact := self.by_path.get(self.fold(_joined(folder, name))):
                return exact
        parts = self.fold(name).split("/")
        ending, near = "/" + "/".join(parts), self.by_end.get("/".join(parts[-2:]), [])
        if below := [file for file in near if self.fold(file.uri).endswith(ending)]:
            return below
        # With --images naming the very folder, the folders in the name are not below it.
        ends = (self.root / "/".join(name.split("/")[start:]) for start in range(1, len(parts)))
        return sorted(file for end in ends for file in self.by_path.get(self.fold(end.uri), []))


class _Folder:
    def __init__(self, listing: Listing) -> None:
        self.listing, self.root = listing, listing.root
        self.exact = _Index(listing.files, self.root, str)

    @functools.cached_property
    def images(self) -> list[Location]:
        return [file for file in self.listing.visible() if has_image_extension(file.name)]

    @functools.cached_property
    def _any_case(self) -> _Index:
        return _Index(self.images, self.root, _folded)

    @functools.cached_property
    def _any_ending(self) -> _Index:
        return _Index(self.images, self.root, _as_id)

    @functools.cached_property
    def folders(self) -> Folders:
        return Folders(self.root, self.images)

    def find(self, name: str, beside: Location, split: str | None) -> _Match:
        found, spelled, by_base_name = self.exact.find(name, beside), True, False
        if not found and _ELSEWHERE.match(name):
            found = self.exact.by_end.get(posixpath.basename(name), [])
            found = [file for file in found if agrees(name, file)] or found
            by_base_name = bool(found)
        if not found:
            index = self._any_case if has_image_extension(name) else self._any_ending
            found, spelled = index.find(name, beside), False
        if not found:
            raise self.lacks(name)
        file, *others = self._likeliest(found, beside, split) if found[1:] else found
        if others:
            raise BadSample(f"the image {name} could be {file} or {others[0]}")
        end = "/".join(file.relative_to(self.root).split("/")[-name.count("/") - 1 :])
        return _Match(file, name if spelled else unicodedata.normalize("NFC", end), by_base_name)

    def lacks(self, name: str) -> BadSample:
        return BadSample(f"the image {name} is not under {self.root}")

    def _likeliest(
        self, found: list[Location], beside: Location, split: str | None
    ) -> list[Location]:
        found = [file for file in found if file.uri.startswith(f"{beside}/")] or found
        if split:
            found = [
                f for f in found if split_in(f.parent.relative_to(self.root)) == split
            ] or found
        # Kaggle's Flickr30k holds its folder of images again, inside itself.
        copies = {file.parent / file.parent.name / file.name for file in found}
        return [file for file in found if file not in copies]


def locate_images(table: CaptionTable, listing: Listing, follow_links: bool, whole: bool) -> None:
    """Leave `table` with the records whose image is there, each with a file of its own.

    With `whole`, the table is meant to cover every folder of the listing.
    """
    folder = _Folder(listing)
    found = _find_all(table, folder)
    files = [file for file, _ in found.values()]
    bounds = Bounds.around(listing.root, files, follow_links)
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
            record.entry.file_name = spelled  # Its id stays as typed, which references also have.
            table.put(record, spelled)
    _one_name_for_each_file(table)
    _warn_of_unnamed(table, folder.images, set(files), whole)
    table.warnings += folder.folders.split_warnings(table)


def _find_all(table: CaptionTable, folder: _Folder) -> dict[str, tuple[Location, str]]:
    rows = list(_searched(table, folder))
    folders_count = any(isinstance(m, _Match) and agrees(typed, m.file) for _, _, typed, m in rows)
    found, doubts = {}, []
    for name, source, typed, match in rows:
        if isinstance(match, BadSample):
            table.drop(name, str(match))
            continue
        record = table.records[name]
        doubt = folder.folders.doubt(record, source, typed, match.file)
        if match.by_base_name and folders_count and not agrees(typed, match.file):
            table.drop(name, str(folder.lacks(typed)))
        elif doubt and record.origin:
            table.drop(name, doubt)
        else:
            found[name] = match.file, name.removesuffix(typed) + match.spelled
            # A lone file may well split a dataset anew, and stored runs have read it so.
            doubts += [f"{record.where}: {doubt}"] if doubt else []
    if doubts:
        table.warnings.append(
            f"{len(doubts):,} images may be the wrong ones. {doubts[0]}. "
            "Put the folder before each such name."
        )
    return found


def _searched(
    table: CaptionTable, folder: _Folder
) -> Iterator[tuple[str, Location, str, _Match | BadSample]]:
    """Each record's name, its caption file, its name in that, and what was found."""
    is_folder = table.file.is_dir()
    for name, record in table.records.items():
        source, typed = record.origin or (table.file, name)
        beside = source if is_folder and not record.origin else source.parent
        try:
            if record.image is None:
                yield name, source, typed, folder.find(typed, beside, record.entry.split)
        except BadSample as error:
            yield name, source, typed, error


def _one_name_for_each_file(table: CaptionTable) -> None:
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
        if not owner and (held_out := _held_out(records)):
            owner, cause = held_out.entry.file_name, f"{file} is also in {held_out.entry.split}"
        for name in names:
            if name != owner:
                table.drop(name, cause)


def _held_out(records: list[Record]) -> Record | None:
    """Of an image that the files of several splits name, the test set keeps its record."""
    if all(record.origin and record.entry.split for record in records):
        return max(records, key=lambda record: SPLITS.index(str(record.entry.split)))
    return None


def _warn_of_unnamed(
    table: CaptionTable, images: list[Location], named: set[Location], whole: bool
) -> None:
    folders = {file.parent for file in named}
    unnamed = (file for file in images if file not in named and (whole or file.parent in folders))
    # Where the images are the rows, those without captions are problems already.
    reported = {problem.where for problem in table.problems}
    if rest := [file for file in unnamed if file.uri not in reported]:
        table.warnings.append(
            f"{len(rest):,} image files, such as {rest[0]}, are in no usable row and are not used."
        )


def _joined(folder: Location, name: str) -> str:
    scheme = folder.uri.removesuffix(folder.path)
    return scheme + posixpath.normpath(posixpath.join(folder.path, name))


def _folded(path: str) -> str:
    """macOS decomposes accents in names, and it and Windows ignore case."""
    return unicodedata.normalize("NFKC", path).casefold()


def _as_id(path: str) -> str:
    """Without its extension, or what COCO puts before a number and a spreadsheet takes away."""
    folder, slash, name = _folded(path).rpartition("/")
    stem = name.rpartition(".")[0] if has_image_extension(name) else name
    return folder + slash + re.sub(r"^(coco_[a-z]+\d{4}_)?0*(?=\d+$)", "", stem)
