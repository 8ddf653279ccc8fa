"""Find the caption files among a folder's other files."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator

from raycap.config import DataConfig
from raycap.data.image_names import loose_id
from raycap.data.listing import Listing
from raycap.data.readers import pairing, published, rivals, sidecars
from raycap.data.readers.columns import NoCaptionColumn
from raycap.data.readers.image_files import ImageFiles, is_zip
from raycap.data.readers.records import read_file, restore_image_names
from raycap.data.readers.table import (
    CaptionTable,
    MatchLevel,
    NotCaptions,
    UnclearColumns,
    UnknownFormat,
    is_folder_metadata,
    merge_tables,
)
from raycap.data.samples import Ambiguity, split_from_name
from raycap.errors import RaycapError
from raycap.storage import Location

_CAPTION_ENDINGS = (".json", ".jsonl", ".jsonlines", ".ndjson", ".token.txt", ".token")
_TABLE_ENDINGS = (".csv", ".tsv")
_ENDINGS = (*_CAPTION_ENDINGS, *_TABLE_ENDINGS, ".parquet", ".txt")
# Flickr8k ships its captions again, lemmatised. COCO's other annotations are slow to rule out.
_IGNORED = re.compile(
    r".*\.lemma\..*|(readme|licen[cs]e).*\.txt"
    r"|(instances|person_keypoints|stuff|panoptic|image_info)_[a-z-]+20\d\d\.json"
)
_CAPTION_NAME = re.compile(r"cap|descri|sentence|text|token|annot", re.IGNORECASE)
_MAX_DEPTH = 3
_MAX_TEXT_FILES = 30  # More .txt files in one folder are sidecars, not caption tables.
_MAX_PROBED, _MAX_PROBE_BYTES = 16, 16 << 20  # Limits on the files that are only compared.

_KNOWN_FORMATS = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr token files, FS-COCO, Stanford "
    "paragraphs, CSV, TSV, JSON Lines and Parquet tables, images with .txt or .xmp files beside "
    "them or captions inside them, and WebDataset shards."
)


def read_captions(
    listing: Listing, images: ImageFiles, config: DataConfig, quick: bool, exact_only: bool = False
) -> CaptionTable | None:
    """Read the captions in a listing. With `exact_only`, return None rather than guess."""
    if config.format in (None, "fscoco") and (place := published.find_fscoco(listing)):
        return published.read_fscoco(place, listing.root, config)
    if config.format == "xmp":
        if not listing.is_folder:
            raise RaycapError(f"{listing.files[0]}: --format xmp takes the folder of the photos.")
        return _or_drafts(sidecars.read_photo_metadata(listing, config))
    if listing.is_folder:
        table = _CaptionFinder(listing, images, config, quick).table(exact_only)
    else:
        table = merge_tables([read_file(file, config, quick) for file in listing.files], listing)
    if table:
        restore_image_names(table)
    return table and _or_drafts(table)


def read_caption_tables(listing: Listing, config: DataConfig) -> CaptionTable | None:
    """A folder's caption files, if it clearly has any. No sidecar and no photo is opened."""
    return _CaptionFinder(listing, ImageFiles(listing, config), config, quick=False).clear_table()


def _or_drafts(table: CaptionTable) -> CaptionTable:
    """A model's sidecars never join a person's captions."""
    if table.drafts and not table.records:
        return table.of_drafts()
    if table.drafts:
        table.warnings.append(
            f"{len(table.drafts):,} images, such as {next(iter(table.drafts))}, have only a "
            f"model's caption, and are left out. --set data.drafts={table.file} trains on them."
        )
    return table


class _CaptionFinder:
    def __init__(
        self, listing: Listing, images: ImageFiles, config: DataConfig, quick: bool
    ) -> None:
        self.listing, self.images, self.config, self.quick = listing, images, config, quick
        self.visible = listing.visible()
        self.pairs = pairing.pair_up(self.visible)
        self.paired = [files for files in self.pairs.values() if files]
        taken = set()
        if len(self.paired) > 1:  # A lone dataset.json beside dataset.png may be a caption file.
            taken = {file for files in self.paired for file in files.values()}
        if config.drafts:
            taken.add(Location.of(config.drafts))
        self.files = _candidates([file for file in self.visible if file not in taken])
        self.results: dict[Location, CaptionTable | RaycapError] = {}

    def table(self, exact_only: bool) -> CaptionTable | None:
        if self.config.format == "txt":
            beside = self._texts_beside(self.pairs)
            has_own = len(self.paired) > len(beside.drafts)
            return beside if has_own else self._texts_apart() or beside
        # A JSON file for each image would pass for a table of one row.
        if not exact_only and self._has_json_for_each() and (apart := self._texts_apart()):
            return apart
        # A CSV file beside another caption file is mostly a list of credits or sizes.
        found = self._find(_CAPTION_ENDINGS, MatchLevel.EXACT, 1)
        found = found or self._find(_TABLE_ENDINGS, MatchLevel.EXACT, 1)
        if not (found or exact_only):
            found = self._less_usual()
        for file, other in self.results.items():
            if (
                found
                and not found.is_review
                and isinstance(other, CaptionTable)
                and other.is_review
            ):
                found.warnings.append(
                    f"{file.name} is a table for review, and is not read. To use it, give it as "
                    "DATA, or to `raycap deliver`."
                )
        return found

    def clear_table(self) -> CaptionTable | None:
        found = self._find(_ENDINGS, MatchLevel.LIKELY)
        return found or self._find(_ENDINGS, MatchLevel.INFERRED, test=self._is_convincing)

    def _less_usual(self) -> CaptionTable:
        """Text files, a table with other columns, the photos' own captions, or a model's."""
        may_be_any = not self.config.format
        beside = self._texts_beside(self.pairs) if self.paired and may_be_any else None
        if beside and _are_captions(beside, self.pairs):
            self._refuse_other_tables(beside, rivals.TEXT_FILES, set())
            return beside
        if found := self._find(_ENDINGS, MatchLevel.LIKELY):
            return found
        if damaged := self._damaged():  # A broken caption file is likelier than any guess.
            raise next(iter(damaged.values()))
        for level in (MatchLevel.GUESSED, MatchLevel.INFERRED):
            if found := self._find(_ENDINGS, level, test=self._names_images):
                return found
        if may_be_any and (found := self._texts_apart()):
            return found
        if unclear := [e for e in self.results.values() if isinstance(e, UnclearColumns)]:
            raise unclear[0]
        if beside and _has_words(beside):
            return beside
        # A table whose images are missing gives the more useful message.
        if found := self._find(_ENDINGS, MatchLevel.INFERRED):
            return found
        # Last, as it opens every image, and photos often keep the captions of their source.
        photos = sidecars.read_photo_metadata(self.listing, self.config) if may_be_any else None
        if photos and photos.records:
            return photos
        if found := self._find(_ENDINGS, MatchLevel.LIKELY, for_review=True):
            return found
        if photos and photos.drafts and not (beside and beside.drafts):
            return photos
        if beside and not beside.records:  # Its problems say why.
            return beside
        raise self._nothing_found()

    def _texts_beside(self, pairs: pairing.Pairs) -> CaptionTable:
        return sidecars.read_text_files(self.listing, self.listing, pairs, self.config)

    def _nothing_found(self) -> RaycapError:
        errors = [e for e in self.results.values() if isinstance(e, NotCaptions)]
        causes = [str(error) for error in errors if not isinstance(error, UnknownFormat)][:3]
        zips = list(filter(is_zip, self.visible))
        advice = f"If they are in {zips[0].name}, unpack it." if zips else _KNOWN_FORMATS
        summary = f"{self.listing.root}: holds no caption file and no shards. {advice}"
        return RaycapError("\n  ".join([summary, *causes]))

    def _has_json_for_each(self) -> bool:
        """Whether all the files that might be tables are named after images."""
        if len(self.files) < 2 or self.config.format:
            return False
        stems = {pairing.stem_of(image) for image in self.pairs}
        return all(
            file.name.lower().endswith(".json") and file.name[:-5] in stems for file in self.files
        )

    def _texts_apart(self) -> CaptionTable | None:
        """Text files in folders of their own, if most of the images have one."""
        if not (listing := self.images.listing):
            return None
        images = self.images.loose or list(self.images.zipped)
        pairs = pairing.pair_apart(images, listing.root, self.visible, self.config)
        if 2 * sum(map(bool, pairs.values())) <= len(pairing.without_masks(pairs)):
            return None
        table = sidecars.read_text_files(self.listing, listing, pairs, self.config)
        return table if _has_words(table) else None

    def _names_images(self, table: CaptionTable) -> bool:
        """Whether any of a table's first rows has an image, as far as that can be told."""
        records = itertools.islice(table.records.items(), 1000)
        if not self._image_ids:
            return True
        return any(record.image or loose_id(name) in self._image_ids for name, record in records)

    @functools.cached_property
    def _image_ids(self) -> set[str]:
        has_zips = any(map(is_zip, self.visible))
        return set() if has_zips else {loose_id(image.name) for image in self.images.loose}

    def _find(
        self,
        endings: tuple[str, ...],
        match: MatchLevel,
        max_depth: int = _MAX_DEPTH,
        test: Callable[[CaptionTable], bool] = bool,
        for_review: bool = False,
    ) -> CaptionTable | None:
        """Merge the matching tables of the shallowest folder level that has any."""
        for depth in range(max_depth + 1):
            files = [
                file
                for file in self.files
                if file.name.lower().endswith(endings) and self._depth(file) == depth
            ]
            tables = [
                table for table in self._tables(files) if table.match <= match and test(table)
            ]
            if match is MatchLevel.INFERRED:  # Not the keywords or licences beside the captions.
                tables = [t for t in tables if _CAPTION_NAME.search(t.file.name)] or tables
            # A table for review neither joins a dataset's captions nor stands in their way.
            if tables := [table for table in tables if table.is_review == for_review]:
                return self._merge_siblings(tables)
        return None

    def _merge_siblings(self, tables: list[CaptionTable]) -> CaptionTable:
        """Merge `tables` with the files of the other splits and parts. Stop if others differ."""
        found = {table.file for table in tables}
        siblings = [
            f for f in self.files if f not in found and any(self._is_sibling(f, g) for g in found)
        ]
        tables = [*tables, *self._tables(siblings)]
        for file, error in self._damaged().items():
            if file in siblings or re.search("caption|dataset|token", file.name.lower()):
                raise error
        for file in siblings:
            self._refuse_if_unclear(file)
        tables += self._other_splits(tables)
        table = merge_tables(tables, self.listing)
        table.warnings += [
            f"Not read: {self.results[file]}"
            for file in dict.fromkeys([*self._damaged(), *siblings])
            if isinstance(self.results[file], RaycapError)
        ]
        source = rivals.as_source(table.file, self.listing.root)
        self._refuse_other_tables(table, source, {one.file for one in tables})
        self._refuse_text_files(table, source)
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
                    if self._is_convincing(table):
                        others.append(table)
                        known.add(split)
        return others

    def _refuse_other_tables(
        self, table: CaptionTable, source: tuple[str, str], read: set[Location]
    ) -> None:
        if not self.config.clean:
            return
        # Check only one of the files whose names differ only in their numbers.
        unread = (x for x in self.files[::-1] if x not in read and not rivals.is_results_file(x))
        kinds = {re.sub(r"\d+", "", file.uri): file for file in unread}
        for file in sorted(kinds.values(), key=lambda x: (self._depth(x), x))[:_MAX_PROBED]:
            if self._adds_captions(file, table):
                root = self.listing.root
                raise rivals.two_sources(root, source, rivals.as_source(file, root))
            if table.file == self.listing.root or _CAPTION_NAME.search(file.name):
                self._refuse_if_unclear(file)

    def _refuse_if_unclear(self, file: Location) -> None:
        """Stop if the file does hold captions, and only a flag can say where."""
        error = self.results.get(file)
        has_flag = self.config.caption_column or self.config.image_column
        is_unclear = isinstance(error, UnclearColumns) and not isinstance(error, NoCaptionColumn)
        if is_unclear and self.config.clean and not has_flag:
            raise RaycapError(f"{error} Or give another file as DATA, or add --format txt.")

    def _adds_captions(self, file: Location, table: CaptionTable) -> bool:
        is_large = file not in self.results and (file.info().size or 0) > _MAX_PROBE_BYTES
        if is_large and file.name.lower().endswith(".json"):
            return rivals.seems_to_hold_captions(file)
        other = next(self._tables([file], quick=True), None)
        if not other or other.is_review:
            return False
        if not (self._is_convincing(other) and self._names_images(other)):
            return False
        entries = [
            x.entry for x in itertools.islice(other.records.values(), rivals.COMPARED_IMAGES)
        ]
        # Any list of ids and words passes for such a table, the images' licences too.
        if other.match is MatchLevel.INFERRED and not _CAPTION_NAME.search(file.name):
            known = set(map(loose_id, table.records))
            entries = [entry for entry in entries if loose_id(entry.file_name) not in known]
        return rivals.adds_captions(entries, table)

    def _refuse_text_files(self, table: CaptionTable, source: tuple[str, str]) -> None:
        is_settled = self.config.format or self.config.caption_column or not self.config.clean
        if len(self.paired) < 2 or is_settled:
            return
        paired = ((image, files) for image, files in self.pairs.items() if files.keys() - {"json"})
        beside = self._texts_beside(dict(itertools.islice(paired, rivals.COMPARED_IMAGES)))
        entries = (record.entry for record in beside.records.values())
        if _has_words(beside) and rivals.adds_captions(entries, table):
            raise rivals.two_sources(self.listing.root, source, rivals.TEXT_FILES)

    def _is_convincing(self, table: CaptionTable) -> bool:
        if table.match is MatchLevel.INFERRED:
            return bool(table.records and self._image_ids) and self._names_images(table)
        return bool(table.records) and table.match <= MatchLevel.LIKELY

    def _split(self, file: Location) -> str | None:
        return split_from_name(file.relative_to(self.listing.root))

    def _damaged(self) -> dict[Location, RaycapError]:
        return {
            file: error
            for file, error in self.results.items()
            if isinstance(error, RaycapError) and not isinstance(error, NotCaptions)
        }

    def _is_sibling(self, file: Location, found: Location) -> bool:
        if is_folder_metadata(file) and is_folder_metadata(found):
            return self._depth(found) > 0 and file.parent != found.parent
        return self._pattern(file) == self._pattern(found)

    def _pattern(self, file: Location) -> str:
        """The file's path with split names and part numbers masked, the same for its siblings."""
        path = re.sub(r"\d+-of-\d+", "", file.relative_to(self.listing.root))
        return re.sub(r"[^\W\d_]+", lambda word: "*" if split_from_name(word[0]) else word[0], path)

    def _depth(self, file: Location) -> int:
        return file.relative_to(self.listing.root).count("/")

    def _tables(self, files: list[Location], quick: bool = False) -> Iterator[CaptionTable]:
        for file in files:
            if file not in self.results:
                try:
                    self.results[file] = read_file(file, self.config, self.quick or quick)
                except RaycapError as error:
                    self.results[file] = error
            if isinstance(table := self.results[file], CaptionTable):
                yield table


def _are_captions(table: CaptionTable, pairs: pairing.Pairs) -> bool:
    """Whether most images have one in their text files, or would have with a flag."""
    unclear = sum(isinstance(problem, Ambiguity) for problem in table.problems)
    images = len(pairing.without_masks(pairs)) - len(table.drafts)
    is_most = 2 * (len(table.records) + unclear) > images
    return is_most and _has_words(table)


def _has_words(table: CaptionTable) -> bool:
    """Text files may also be an object detector's labels, which are numbers."""
    entries = (record.entry for record in table.records.values())
    texts = (text for entry in entries for text in entry.captions + entry.paragraphs)
    is_unclear = any(isinstance(problem, Ambiguity) for problem in table.problems)
    return is_unclear or any(re.search(r"[^\W\d]{2}|^[^\W\d]", text) for text in texts)


def _candidates(files: list[Location]) -> list[Location]:
    named = [file for file in files if file.name.lower().endswith(_ENDINGS)]
    texts = Counter(file.parent for file in named if file.name.lower().endswith(".txt"))
    return [
        file
        for file in named
        if not _IGNORED.fullmatch(name := file.name.lower())
        if texts[file.parent] <= _MAX_TEXT_FILES or not re.search(r"(?<!\.token)\.txt\Z", name)
    ]
