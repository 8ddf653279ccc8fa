"""Merge several caption files, the splits or parts of one dataset, into one table."""

import re
from collections import Counter

from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.samples import split_from_name
from raycap.data.sources.formats.table import CaptionTable
from raycap.errors import RaycapError
from raycap.storage import Location

# The names of parts: the Hub's, Spark's, plain numbers, Ray Data's and Arrow's, DuckDB's.
_PART = re.compile(
    r"-of-\d+|^part[-_.]\d+|^\d+\.|[0-9a-f]{32}[-_]\d+|^data_\d{1,3}\.parquet", re.IGNORECASE
)


def is_metadata(file: Location) -> bool:
    """Whether it describes its own folder, as in Hugging Face's imagefolder."""
    return file.name.lower() in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def merge_tables(tables: list[CaptionTable], listing: Listing) -> CaptionTable:
    if len(tables) == 1:
        return tables[0]
    files = [table.file for table in tables]
    folders = {file: file.parent.relative_to(listing.root) for file in files}
    splits = [split_from_name(file.name) or split_from_name(folders[file]) for file in files]
    if listing.is_folder and not _belong_together(files, splits, listing):
        names = ", ".join(file.relative_to(listing.root) for file in files[:5])
        raise RaycapError(
            f"{listing.root}: holds several caption files ({names}). "
            "Name one of them, or several with a pattern such as 'captions_{train,val}.json'."
        )
    splits = splits if len(set(splits)) > 1 else [None] * len(splits)
    formats = " and ".join(dict.fromkeys(table.format for table in tables))
    whole = CaptionTable(listing.root, f"{formats}, {len(tables)} files")
    in_one_folder = len({file.parent for file in files}) == 1
    # 0.jpg of train.csv need not be 0.jpg of test.csv.
    pairs = {(name, split) for t, split in zip(tables, splits, strict=True) for name in t.records}
    splits_with = Counter(name for name, _ in pairs)
    for table, split in zip(tables, splits, strict=True):
        whole.read, whole.rejected = whole.read + table.read, whole.rejected + table.rejected
        whole.is_partial |= table.is_partial
        whole.problems += table.problems
        whole.warnings += [one for one in table.warnings if one not in whole.warnings]
        for name, record in table.records.items():
            record.entry.split = record.entry.split or split
            record.origin = (table.file, name)
            prefix = split if splits_with[name] > 1 else ""
            prefix = prefix if in_one_folder else folders[table.file]
            qualify = prefix and not name.startswith(f"{prefix}/")
            whole.put(record, f"{prefix}/{name}" if qualify else name)
    return whole


def _belong_together(files: list[Location], splits: list[str | None], listing: Listing) -> bool:
    """Whether these are splits or parts of one dataset, unlike COCO's 2014 and 2017 files."""
    if None in splits and any(splits):
        return False
    for split in set(splits):
        group = [file for file, own in zip(files, splits, strict=True) if own == split]
        folders = {file.parent for file in group}
        described = len(folders) == len(group) and all(map(is_metadata, group))
        parts = len(folders) == 1 and all(_PART.search(file.name) for file in group)
        if len(group) > 1 and not (described or parts or _have_own_images(group, listing)):
            return False
    return True


def _have_own_images(files: list[Location], listing: Listing) -> bool:
    """Whether files of one name each lie in a folder of their own, with images in or below it."""
    if len({file.name for file in files}) > 1:
        return False
    folders = {file.parent for file in listing.files if has_image_extension(file.name)}
    folders |= {folder.parent for folder in folders}
    return all(file.parent in folders for file in files)
