"""The caption table that every format fills: a record for each image, and what was rejected.

The tables of several files, the splits or parts of one dataset, merge into one.
"""

import contextlib
import enum
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from raycap.data.cleaning import Cleaner
from raycap.data.images import has_image_extension
from raycap.data.listing import Listing
from raycap.data.rejects import ReadStats
from raycap.data.review import ReviewRow
from raycap.data.samples import DRAFT, BadSample, Entry, ImageFile, Problem, Record, split_from_name
from raycap.errors import RaycapError
from raycap.progress import Progress
from raycap.storage import Location

T = TypeVar("T")
_QUIET_ROWS = 50_000

# The names of parts: the Hub's, Spark's, plain numbers, Ray Data's and Arrow's, DuckDB's.
_PART = re.compile(
    r"-of-\d+|^part[-_.]\d+|^\d+\.|[0-9a-f]{32}[-_]\d+|^data_\d{1,3}\.parquet", re.IGNORECASE
)


class MatchLevel(enum.IntEnum):
    """How clearly a file is a caption file. In a folder, those with the lowest value are read."""

    EXACT = 0
    LIKELY = 1
    GUESSED = 2
    INFERRED = 3  # From nested records, from keys, or from ids without a header.


class NotCaptions(RaycapError):
    """A file is not a caption file. When searching a folder, it is skipped."""


class UnknownFormat(NotCaptions):
    """A text file is like none of the formats."""


class UnclearColumns(NotCaptions):
    """A table names images, but only a flag can say which of its columns to use."""


@dataclass
class CaptionTable:
    file: Location
    format: str
    cleaner: Cleaner = field(default_factory=Cleaner)
    records: dict[str, Record] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    only_listed: bool = False  # Images that the source puts in no split are left out.
    is_partial: bool = False  # Only the beginning of the file was read.
    match: MatchLevel = MatchLevel.EXACT
    is_review: bool = False  # A table that raycap wrote, for a person to go through.
    # A model's captions in sidecars and photos. They are read only where there are no others.
    drafts: dict[str, Record] = field(default_factory=dict)
    row_numbers: str | None = None  # The column of ids, if that may only count the rows.
    # Counts of captions. An unreadable row, or an image without captions, counts as one.
    read: int = 0
    rejected: int = 0
    rowless: int = 0  # Of the rejected, those that `note` counted.
    _tags: dict[str, set[str]] = field(default_factory=dict)  # Of images that have several rows.

    def read_stats(self) -> ReadStats:
        used = sum(record.entry.text_count for record in self.records.values())
        return ReadStats("captions", self.read, used, self.rejected)

    def counted(self, rows: Iterable[T]) -> Iterator[T]:
        """The same rows, with progress shown if they are many."""
        progress = Progress(f"read {self.file.name}", None, "rows")
        rest = iter(rows)
        yield from itertools.islice(rest, _QUIET_ROWS)
        if (following := next(rest, None)) is not None:
            with progress:
                progress.advance(_QUIET_ROWS)
                for row in itertools.chain([following], rest):
                    yield row
                    progress.advance()

    @contextlib.contextmanager
    def row(self, where: str) -> Iterator[None]:
        """A BadSample in the block rejects this row alone."""
        read, kept = self.read, self.read - self.rejected
        try:
            yield
        except BadSample as error:
            self.read = max(self.read, read + 1)
            self.rejected = self.read - kept
            self.problems.append(error.at(where))

    def note(self, where: object, cause: str) -> None:
        """Reject something that has no row, such as an image without captions."""
        self.rowless += 1
        with self.row(str(where)):
            raise BadSample(cause)

    def drop(self, name: str, cause: str) -> None:
        """Reject an image with all its captions."""
        self._reject(self.records.pop(name), cause)

    def add(
        self,
        entry: Entry,
        where: str,
        image: ImageFile | None = None,
        rows: tuple[ReviewRow, ...] = (),
    ) -> None:
        """Count and add a row. Rows of the same image are merged, even if they are not adjacent."""
        self.read += (given := entry.text_count)
        dropped = self.cleaner.clean(entry)
        self.read -= given - dropped - entry.text_count  # What was left out is no bad input.
        if given and not (entry.text_count or dropped):
            return
        if not entry.text_count:
            raise BadSample(f"{entry.file_name} has no caption with words")
        self.rejected += dropped
        self.problems += [Problem(where, f"a caption of {entry.file_name} has no words")] * dropped
        self.put(Record(entry, where, image, rows=rows), _plain(entry.file_name))

    def add_rejection(self, row: ReviewRow) -> None:
        """It gives a record without texts, which only `deliver` keeps."""
        entry = Entry(row.image, row.image, [])
        self.put(Record(entry, row.where, rows=(row,)), _plain(row.image))

    def of_drafts(self) -> "CaptionTable":
        records = self.drafts
        return CaptionTable(
            self.file, f"{self.format} by a model", records=records, read=len(records)
        )

    def put(self, record: Record, name: str) -> None:
        """Store a record that is already counted, under the key `name`."""
        entry = record.entry
        entry.image_id = name if entry.image_id == entry.file_name else entry.image_id
        entry.file_name = name
        first = self.records.setdefault(name, record).entry
        if first is entry:
            self._tags.pop(name, None)
            return
        self.records[name].rows += record.rows
        if (
            first.text_count
            and entry.text_count
            and (first.split == DRAFT) != (entry.split == DRAFT)
        ):
            # An image that has a person's caption gets no draft.
            self.read -= (first if first.split == DRAFT else entry).text_count
            if entry.split == DRAFT:
                return
            first.split, first.captions = None, []
        if first.split and entry.split and first.split != entry.split:
            self._reject(record, f"{name} is in {entry.split} here and {first.split} above")
            return
        first.split = first.split or entry.split
        first.captions += entry.captions
        first.paragraphs += entry.paragraphs
        if entry.tags:
            known = self._tags.get(name) or self._tags.setdefault(name, set(first.tags))
            first.tags += [tag for tag in entry.tags if tag not in known]
            known.update(entry.tags)

    def _reject(self, record: Record, cause: str) -> None:
        if record.entry.text_count or not record.rows:  # A rejected photo may have been deleted.
            self.rejected += record.entry.text_count
            self.problems.append(Problem(record.where, cause))


def _plain(name: str) -> str:
    return name.strip().replace("\\", "/").removeprefix("./")


def is_folder_metadata(file: Location) -> bool:
    """Whether a caption file is for its folder alone, as in Hugging Face's imagefolder."""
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
        whole.cleaner.counts += table.cleaner.counts
        whole.read += table.read
        whole.rejected += table.rejected
        whole.rowless += table.rowless
        whole.is_partial |= table.is_partial
        whole.is_review |= table.is_review
        whole.problems += table.problems
        whole.warnings += [one for one in table.warnings if one not in whole.warnings]
        for name, record in table.records.items():
            record.entry.split = record.entry.split or split
            record.origin = (table.file, name)
            if in_one_folder:
                prefix = split if splits_with[name] > 1 else ""
            else:
                prefix = folders[table.file]
            qualify = prefix and not name.startswith(f"{prefix}/")
            whole.put(record, f"{prefix}/{name}" if qualify else name)
    return whole


def _belong_together(files: list[Location], splits: list[str | None], listing: Listing) -> bool:
    """Whether these are splits or parts of one dataset, unlike COCO's 2014 and 2017 files."""
    if None in splits and any(splits):
        return False
    for split in set(splits):
        group = [file for file, its_split in zip(files, splits, strict=True) if its_split == split]
        folders = {file.parent for file in group}
        described = len(folders) == len(group) and all(map(is_folder_metadata, group))
        parts = len(folders) == 1 and all(_PART.search(file.name) for file in group)
        if len(group) > 1 and not (described or parts or _have_separate_images(group, listing)):
            return False
    return True


def _have_separate_images(files: list[Location], listing: Listing) -> bool:
    """Whether files of one name each lie in a folder of their own, with images in or below it."""
    if len({file.name for file in files}) > 1:
        return False
    folders = {file.parent for file in listing.files if has_image_extension(file.name)}
    folders |= {folder.parent for folder in folders}
    return all(file.parent in folders for file in files)
