"""Give each record of a caption table its image file. Only files below the root are read."""

import functools
import posixpath
import unicodedata
from collections import Counter, defaultdict

from raycap.config import DataConfig
from raycap.data.image_names import fold_case, plain_name
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing, is_below
from raycap.data.readers.image_files import LinkGuard, ZippedImage
from raycap.data.readers.table import CaptionTable, is_folder_metadata
from raycap.data.resolver import Resolver, Wanted
from raycap.data.samples import SPLITS, BadSample, Record, split_from_folder, split_from_name
from raycap.errors import RaycapError
from raycap.storage import Location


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
    finder = _Finder(table, listing)
    found = finder.find_all()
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
        finder.tell_of_unused(set(files), whole)
    if config.split_folders:
        finder.split_by_folders()
    for record in table.records.values():
        if zipped and isinstance(record.image, Location):
            record.image = zipped.get(record.image, record.image)


class _Finder:
    def __init__(self, table: CaptionTable, listing: Listing) -> None:
        self.table, self.listing, self.root = table, listing, listing.root
        self.images = [file for file in listing.visible() if has_image_extension(file.name)]
        folders = {image.parent for image in self.images}
        self.splits = {one: split_from_folder(one.relative_to(self.root)) for one in folders}
        self.known_splits = set(self.splits.values())
        self.missing = 0

    def find_all(self) -> dict[str, tuple[Location, str]]:
        """Each record's file, and its name as it is spelled on disk. The others are dropped."""
        table = self.table
        others = sorted(set(self.listing.files).difference(self.images))
        files = [*self.images, *others]
        resolver = Resolver(
            [x.uri for x in self.images], self.root.uri, (), [x.uri for x in others]
        )
        folder = table.file if table.file.is_dir() else table.file.parent
        wanted = {
            name: Wanted(record.origin[1], record.origin[0].parent.uri, record.entry.split)
            if record.origin
            else Wanted(name, folder.uri, record.entry.split)
            for name, record in table.records.items()
            if record.image is None
        }
        found, loose, misplaced = {}, [], {}
        for name, match in zip(wanted, resolver.resolve(list(wanted.values())), strict=True):
            typed, fitting = wanted[name].name, [files[place] for place in match.images[:2]]
            if len(fitting) > 1:
                table.drop(name, f"the image {typed} could be {fitting[0]} or {fitting[1]}")
            elif not fitting:
                table.drop(name, f"the image {typed} is not under {self.root}")
                self.missing += 1
            else:
                spelled = typed if match.is_loose else self._spelled(typed, fitting[0])
                found[name] = fitting[0], name.removesuffix(typed) + spelled
                loose += [name] * match.is_loose
                if cause := self._misplacement(table.records[name], typed, fitting[0]):
                    misplaced[name] = cause
        for name, cause in misplaced.items():
            # A single caption file may split a dataset anew, if its names tell its images apart.
            if table.records[name].origin or len(misplaced) == 1 or self._names_repeat:
                table.drop(name, cause)
                del found[name]
        if loose := [name for name in loose if name in found]:
            table.warnings.append(
                f"{len(loose):,} images were found under another name, such as {loose[0]} as "
                f"{found[loose[0]][0]}."
            )
        return found

    @functools.cached_property
    def _names_repeat(self) -> bool:
        return max(Counter(image.name for image in self.images).values()) > 1

    def _spelled(self, typed: str, file: Location) -> str:
        if file.uri.endswith(f"/{typed}"):
            return typed
        name = typed if posixpath.basename(typed) == file.name else plain_name(typed)
        end = "/".join(file.relative_to(self.root).split("/")[-name.count("/") - 1 :])
        has_other_folders = fold_case(end) != fold_case(name)
        is_right = name == end or (posixpath.basename(name) == file.name and has_other_folders)
        return name if is_right else unicodedata.normalize("NFC", end)

    def _misplacement(self, record: Record, typed: str, file: Location) -> str | None:
        """Why `file` may be another image of the name `typed`, or else None."""
        if "/" in typed and typed.split("/")[-2].casefold() == file.parent.name.casefold():
            return None
        split, actual = record.entry.split, self.splits.get(file.parent)
        is_elsewhere = split and actual and split != actual and split in self.known_splits
        # Karpathy trains on COCO_val2014_1.jpg.
        if is_elsewhere and actual != split_from_name(typed):
            return f"the image {typed} is in {split}, but was found only as {file}"
        source = record.origin[0] if record.origin else self.table.file
        if is_folder_metadata(source) and not is_below(file, home := source.parent):
            has_images = home in self.splits or (record.origin and is_below(source, self.root))
            if has_images:
                return f"the image {typed} is not under {home}, but was found only as {file}"
        return None

    def tell_of_unused(self, named: set[Location], whole: bool) -> None:
        table, folders = self.table, {file.parent for file in named}
        # With sidecar files, an image without captions has already been reported as a problem.
        reported = {problem.where for problem in table.problems}
        reported |= {record.where for record in table.drafts.values()}
        unnamed = (file for file in self.images if file not in named and file.uri not in reported)
        if not (unused := [file for file in unnamed if whole or file.parent in folders]):
            return
        if table.row_numbers and named and self.missing:
            raise RaycapError(
                f"{table.file}: '{table.row_numbers}' may only count the rows, as some of its "
                f"numbers have no image, and {unused[0]} has no row. If it does name the images, "
                f"add --image-column {table.row_numbers}."
            )
        table.warnings.append(
            f"{len(unused):,} image files, such as {unused[0]}, are in no usable row and are not "
            "used."
        )

    def split_by_folders(self) -> None:
        unsplit = (record for record in self.table.records.values() if not record.entry.split)
        splits = [
            (r, self.splits.get(r.image.parent)) for r in unsplit if isinstance(r.image, Location)
        ]
        if len({split for _, split in splits} - {None}) > 1:
            for record, split in splits:
                record.entry.split = split


def _drop_shared_files(table: CaptionTable) -> None:
    claims: dict[Location, list[str]] = defaultdict(list)
    for name, record in table.records.items():
        if isinstance(record.image, Location):
            claims[record.image].append(name)
    for file, names in claims.items():
        if len(names) == 1:
            continue
        records = [table.records[name] for name in names]
        # train/0.jpg and test/0.jpg are two pictures, and this file is only one of them.
        owner = next((name for name in names if file.uri.endswith(f"/{name}")), None)
        cause = f"{names[0]} and {names[1]} would both be the file {file}"
        if not owner and all(record.origin and record.entry.split in SPLITS for record in records):
            # If the files of several splits name one image, test keeps it, or else val.
            held_out = max(records, key=lambda record: SPLITS.index(str(record.entry.split)))
            owner = held_out.entry.file_name
            cause = f"{file} is also in {held_out.entry.split}"
        for name in names:
            if name != owner:
                table.drop(name, cause)
