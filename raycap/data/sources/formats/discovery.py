"""Finding the captions in a folder, among its other files."""

import re
from collections import Counter
from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data.listing import Listing
from raycap.data.samples import split_in
from raycap.data.sources.formats import KNOWN, fscoco, read_file, sidecars
from raycap.data.sources.formats.merge import is_metadata, merged
from raycap.data.sources.formats.parquet import settle_names
from raycap.data.sources.formats.table import CaptionTable, Fit, NotCaptions
from raycap.errors import RaycapError
from raycap.storage import Location

_OWN_ENDINGS = (".json", ".jsonl", ".ndjson", ".token.txt", ".token")
_TABLE_ENDINGS = (".csv", ".tsv")
_ENDINGS = (*_OWN_ENDINGS, *_TABLE_ENDINGS, ".parquet", ".txt")
# Flickr8k ships its captions again, lemmatised. COCO's other annotations are slow to rule out.
_PASSED_OVER = re.compile(
    r".*\.lemma\..*|(readme|licen[cs]e).*\.txt"
    r"|(instances|person_keypoints|stuff|panoptic|image_info)_[a-z-]+20\d\d\.json"
)
_DEEPEST = 3
_MOST_TEXT_FILES = 30  # More in one folder are not a caption file each.
_MOST_OTHERS, _LARGEST_OTHER = 16, 16 << 20  # Files that are opened only to warn of them.


def read_captions(listing: Listing, config: DataConfig, usual: bool = False) -> CaptionTable | None:
    """The captions among these files. With `usual`, only plain ones, or else None."""
    if config.format in (None, "fscoco") and (place := fscoco.place_in(listing)):
        return fscoco.read(place, listing.root, config.follow_links)
    if listing.is_folder:
        table = _Search(listing, config).table(usual)
    else:
        table = merged([read_file(file, config) for file in listing.files], listing)
        table.warnings += listing.gap_warnings()
    if table:
        settle_names(table)
    return table


class _Search:
    def __init__(self, listing: Listing, config: DataConfig) -> None:
        self.listing, self.config = listing, config
        self.pairs = sidecars.pair_up(visible := listing.visible())
        self.paired = [files for files in self.pairs.values() if files]
        # A lone dataset.json beside dataset.png may still be a caption file.
        taken = {file for files in self.paired for file in files.values() if self.paired[1:2]}
        self.files = _candidates([file for file in visible if file not in taken])
        self.results: dict[Location, CaptionTable | RaycapError] = {}

    def table(self, usual: bool) -> CaptionTable | None:
        if self.config.format == "txt":
            return self._sidecars()
        # A CSV file beside another caption file is mostly a list of credits or sizes.
        found = self._first(_OWN_ENDINGS, Fit.USUAL, 1) or self._first(_TABLE_ENDINGS, Fit.USUAL, 1)
        if found or usual:
            return found
        beside = self._sidecars() if self.paired and not self.config.format else None
        if beside and 2 * len(beside.records) > len(self.pairs):
            beside.warnings += self._unread(set())
            return beside
        if found := self._first(_ENDINGS, Fit.LIKELY):
            return found
        if damaged := self._damaged():  # Likelier to be the captions than any guess.
            raise next(iter(damaged.values()))
        if found := self._first(_ENDINGS, Fit.GUESSED) or beside:
            return found
        errors = [str(error) for error in self.results.values() if isinstance(error, NotCaptions)]
        remarks = [f"\n  {error}" for error in errors if KNOWN not in error][:3]
        raise RaycapError(
            f"{self.listing.root}: holds no caption file and no shards. {KNOWN}{''.join(remarks)}"
        )

    def _sidecars(self) -> CaptionTable:
        return sidecars.read(self.listing, self.pairs, self.config)

    def _first(
        self, endings: tuple[str, ...], fit: Fit, deepest: int = _DEEPEST
    ) -> CaptionTable | None:
        """The tables of the shallowest level that has any, as one."""
        for depth in range(deepest + 1):
            files = [
                file
                for file in self.files
                if file.name.lower().endswith(endings) and self._depth(file) == depth
            ]
            if tables := [table for table in self._tables(files) if table.fit <= fit]:
                return self._completed(tables)
        return None

    def _completed(self, tables: list[CaptionTable]) -> CaptionTable:
        """Add the other splits' files, which may be of another kind, and tell of unread ones."""
        found = {table.file for table in tables}
        akin = [f for f in self.files if f not in found and any(self._akin(f, g) for g in found)]
        tables = [*tables, *self._tables(akin)]
        for file, error in self._damaged().items():
            if file in akin or re.search("caption|dataset|token", file.name.lower()):
                raise error
        tables += self._other_splits(tables)
        table = merged(tables, self.listing)
        table.warnings += [
            f"Not read: {self.results[file]}"
            for file in dict.fromkeys([*self._damaged(), *akin])
            if isinstance(self.results[file], RaycapError)
        ]
        table.warnings += self._unread({table.file for table in tables})
        return table

    def _other_splits(self, tables: list[CaptionTable]) -> list[CaptionTable]:
        """As test.csv is to train.jsonl: one file for each split that is still lacking."""
        stems = {self._pattern(table.file).rpartition(".")[0] for table in tables}
        known = {self._split(table.file) for table in tables}
        known |= {record.entry.split for table in tables for record in table.records.values()}
        others = []
        for file in self.files:
            split = self._split(file)
            if split and split not in known and self._pattern(file).rpartition(".")[0] in stems:
                for table in self._tables([file]):
                    if table.fit <= Fit.LIKELY and table.records:
                        others.append(table)
                        known.add(split)
        return others

    def _unread(self, read: set[Location]) -> list[str]:
        """A warning of the other files that look like captions."""
        # One stands for all that differ only in their numbers.
        kinds = {
            re.sub(r"\d+", "", file.uri): file for file in self.files[::-1] if file not in read
        }
        files = sorted(kinds.values(), key=lambda file: (self._depth(file), file))[:_MOST_OTHERS]
        names = [f.relative_to(self.listing.root) for f in files if self._may_hold_captions(f)]
        warning = (
            f"Not read, though there may be captions in it: {', '.join(names[:5])}. To read other "
            "files or several, name them with a pattern such as '{a.csv,b/*.parquet}'."
        )
        return [warning] if names else []

    def _may_hold_captions(self, file: Location) -> bool:
        if file not in self.results and (file.info().size or 0) > _LARGEST_OTHER:
            return True
        return any(table.fit <= Fit.LIKELY and table.records for table in self._tables([file]))

    def _split(self, file: Location) -> str | None:
        return split_in(file.relative_to(self.listing.root))

    def _damaged(self) -> dict[Location, RaycapError]:
        return {
            file: error
            for file, error in self.results.items()
            if isinstance(error, RaycapError) and not isinstance(error, NotCaptions)
        }

    def _akin(self, file: Location, found: Location) -> bool:
        if is_metadata(file) and is_metadata(found):
            return self._depth(found) > 0 and file.parent != found.parent
        return self._pattern(file) == self._pattern(found)

    def _pattern(self, file: Location) -> str:
        """Its path without the words and numbers that tell splits and parts apart."""
        path = re.sub(r"\d+-of-\d+", "", file.relative_to(self.listing.root))
        return re.sub(r"[^\W\d_]+", lambda word: "*" if split_in(word[0]) else word[0], path)

    def _depth(self, file: Location) -> int:
        return file.relative_to(self.listing.root).count("/")

    def _tables(self, files: list[Location]) -> Iterator[CaptionTable]:
        for file in files:
            if file not in self.results:
                try:
                    self.results[file] = read_file(file, self.config)
                except RaycapError as error:
                    self.results[file] = error
            if isinstance(table := self.results[file], CaptionTable):
                yield table


def _candidates(files: list[Location]) -> list[Location]:
    named = [file for file in files if file.name.lower().endswith(_ENDINGS)]
    texts = Counter(file.parent for file in named if file.name.lower().endswith(".txt"))

    def is_one_of_many(file: Location) -> bool:
        plain = file.name.lower().endswith(".txt") and not file.name.lower().endswith(_OWN_ENDINGS)
        return plain and texts[file.parent] > _MOST_TEXT_FILES

    return [f for f in named if not (_PASSED_OVER.fullmatch(f.name.lower()) or is_one_of_many(f))]
