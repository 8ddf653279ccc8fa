"""Find the caption files in a folder, among its other files."""

import re
from collections import Counter
from collections.abc import Iterator

from raycap.config import DataConfig
from raycap.data.listing import Listing
from raycap.data.samples import split_from_name
from raycap.data.sources.formats import KNOWN_FORMATS, fscoco, read_file, sidecars
from raycap.data.sources.formats.merge import is_metadata, merge_tables
from raycap.data.sources.formats.parquet import restore_image_names
from raycap.data.sources.formats.table import CaptionTable, MatchLevel, NotCaptions
from raycap.errors import RaycapError
from raycap.storage import Location

_CAPTION_ENDINGS = (".json", ".jsonl", ".ndjson", ".token.txt", ".token")
_TABLE_ENDINGS = (".csv", ".tsv")
_ENDINGS = (*_CAPTION_ENDINGS, *_TABLE_ENDINGS, ".parquet", ".txt")
# Flickr8k ships its captions again, lemmatised. COCO's other annotations are slow to rule out.
_IGNORED = re.compile(
    r".*\.lemma\..*|(readme|licen[cs]e).*\.txt"
    r"|(instances|person_keypoints|stuff|panoptic|image_info)_[a-z-]+20\d\d\.json"
)
_MAX_DEPTH = 3
_MAX_TEXT_FILES = 30  # More .txt files in one folder are sidecars, not caption tables.
_MAX_PROBED, _MAX_PROBE_BYTES = 16, 16 << 20  # Limits on files opened only for a warning.


def read_captions(
    listing: Listing, config: DataConfig, exact_only: bool = False
) -> CaptionTable | None:
    """Read the captions in a listing. With `exact_only`, return None rather than guess."""
    if config.format in (None, "fscoco") and (place := fscoco.detect(listing)):
        return fscoco.read(place, listing.root, config)
    if listing.is_folder:
        table = _CaptionFinder(listing, config).table(exact_only)
    else:
        table = merge_tables([read_file(file, config) for file in listing.files], listing)
        table.warnings += listing.gap_warnings()
    if table:
        restore_image_names(table)
    return table


class _CaptionFinder:
    def __init__(self, listing: Listing, config: DataConfig) -> None:
        self.listing, self.config = listing, config
        self.pairs = sidecars.pair_up(visible := listing.visible())
        self.paired = [files for files in self.pairs.values() if files]
        # A lone dataset.json beside dataset.png may still be a caption file.
        taken = {file for files in self.paired for file in files.values() if self.paired[1:2]}
        self.files = _candidates([file for file in visible if file not in taken])
        self.results: dict[Location, CaptionTable | RaycapError] = {}

    def table(self, exact_only: bool) -> CaptionTable | None:
        if self.config.format == "txt":
            return sidecars.read(self.listing, self.pairs, self.config)
        # A CSV file beside another caption file is mostly a list of credits or sizes.
        found = self._find(_CAPTION_ENDINGS, MatchLevel.EXACT, 1)
        found = found or self._find(_TABLE_ENDINGS, MatchLevel.EXACT, 1)
        if found or exact_only:
            return found
        has_sidecars = self.paired and not self.config.format
        beside = sidecars.read(self.listing, self.pairs, self.config) if has_sidecars else None
        if beside and 2 * len(beside.records) > len(self.pairs):
            beside.warnings += self._unread_warnings(set())
            return beside
        if found := self._find(_ENDINGS, MatchLevel.LIKELY):
            return found
        if damaged := self._damaged():  # A broken caption file is likelier than any guess.
            raise next(iter(damaged.values()))
        if found := self._find(_ENDINGS, MatchLevel.GUESSED) or beside:
            return found
        errors = [str(e) for e in self.results.values() if isinstance(e, NotCaptions)]
        remarks = "".join([f"\n  {error}" for error in errors if KNOWN_FORMATS not in error][:3])
        raise RaycapError(
            f"{self.listing.root}: holds no caption file and no shards. {KNOWN_FORMATS}{remarks}"
        )

    def _find(
        self, endings: tuple[str, ...], match: MatchLevel, max_depth: int = _MAX_DEPTH
    ) -> CaptionTable | None:
        """Merge the matching tables of the shallowest folder level that has any."""
        for depth in range(max_depth + 1):
            files = [
                file
                for file in self.files
                if file.name.lower().endswith(endings) and self._depth(file) == depth
            ]
            if tables := [table for table in self._tables(files) if table.match <= match]:
                return self._merge_siblings(tables)
        return None

    def _merge_siblings(self, tables: list[CaptionTable]) -> CaptionTable:
        """Merge `tables` with the files of the other splits and parts, and warn of unread files."""
        found = {table.file for table in tables}
        siblings = [
            f for f in self.files if f not in found and any(self._is_sibling(f, g) for g in found)
        ]
        tables = [*tables, *self._tables(siblings)]
        for file, error in self._damaged().items():
            if file in siblings or re.search("caption|dataset|token", file.name.lower()):
                raise error
        tables += self._other_splits(tables)
        table = merge_tables(tables, self.listing)
        table.warnings += [
            f"Not read: {self.results[file]}"
            for file in dict.fromkeys([*self._damaged(), *siblings])
            if isinstance(self.results[file], RaycapError)
        ]
        table.warnings += self._unread_warnings({table.file for table in tables})
        return table

    def _other_splits(self, tables: list[CaptionTable]) -> list[CaptionTable]:
        """One file for each missing split, even in another format: test.csv for train.jsonl."""
        stems = {self._pattern(table.file).rpartition(".")[0] for table in tables}
        known = {self._split(table.file) for table in tables}
        known |= {record.entry.split for table in tables for record in table.records.values()}
        others = []
        for file in self.files:
            split = self._split(file)
            if split and split not in known and self._pattern(file).rpartition(".")[0] in stems:
                for table in self._tables([file]):
                    if table.match <= MatchLevel.LIKELY and table.records:
                        others.append(table)
                        known.add(split)
        return others

    def _unread_warnings(self, read: set[Location]) -> list[str]:
        """A warning of the other files that look like captions."""
        # Check only one of the files whose names differ only in their numbers.
        kinds = {
            re.sub(r"\d+", "", file.uri): file for file in self.files[::-1] if file not in read
        }
        files = sorted(kinds.values(), key=lambda file: (self._depth(file), file))[:_MAX_PROBED]
        names = [f.relative_to(self.listing.root) for f in files if self._may_hold_captions(f)]
        warning = (
            f"Not read, though there may be captions in it: {', '.join(names[:5])}. To read other "
            "files or several, name them with a pattern such as '{a.csv,b/*.parquet}'."
        )
        return [warning] if names else []

    def _may_hold_captions(self, file: Location) -> bool:
        if file not in self.results and (file.info().size or 0) > _MAX_PROBE_BYTES:
            return True
        return any(t.match <= MatchLevel.LIKELY and t.records for t in self._tables([file]))

    def _split(self, file: Location) -> str | None:
        return split_from_name(file.relative_to(self.listing.root))

    def _damaged(self) -> dict[Location, RaycapError]:
        return {
            file: error
            for file, error in self.results.items()
            if isinstance(error, RaycapError) and not isinstance(error, NotCaptions)
        }

    def _is_sibling(self, file: Location, found: Location) -> bool:
        if is_metadata(file) and is_metadata(found):
            return self._depth(found) > 0 and file.parent != found.parent
        return self._pattern(file) == self._pattern(found)

    def _pattern(self, file: Location) -> str:
        """The file's path with split names and part numbers masked, the same for its siblings."""
        path = re.sub(r"\d+-of-\d+", "", file.relative_to(self.listing.root))
        return re.sub(r"[^\W\d_]+", lambda word: "*" if split_from_name(word[0]) else word[0], path)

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
    return [
        file
        for file in named
        if not _IGNORED.fullmatch(name := file.name.lower())
        if texts[file.parent] <= _MAX_TEXT_FILES or not re.search(r"(?<!\.token)\.txt\Z", name)
    ]
