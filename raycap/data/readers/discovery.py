"""Find the caption files among a folder's other files, and tell each one's format by content."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator

from raycap.config import DataConfig
from raycap.data.image_names import loose_id
from raycap.data.listing import Listing
from raycap.data.readers import json_tables, pairing, published, sidecars
from raycap.data.readers.delimited import find_header, has_header, read_delimited
from raycap.data.readers.image_files import ImageFiles, is_zip
from raycap.data.readers.parquet import PARQUET_MAGIC, read_parquet, restore_image_names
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
from raycap.plaintext import decode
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
_MAX_PROBED, _MAX_PROBE_BYTES = 16, 16 << 20  # Limits on files opened only for a warning.

_KNOWN_FORMATS = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr token files, FS-COCO, Stanford "
    "paragraphs, CSV, TSV, JSON Lines and Parquet tables, images with .txt or .xmp files beside "
    "them or captions inside them, and WebDataset shards."
)
_MAX_TEXT_FILE_BYTES = 16 << 30
_QUICK_ROWS, _QUICK_BYTES = 50_000, 8 << 20
_JSON_FORMATS: dict[str, tuple[Callable[..., bool], Callable[..., CaptionTable]]] = {
    "coco": (published.is_coco, published.read_coco),
    "stanford": (published.is_stanford, published.read_stanford),
    "karpathy": (published.is_karpathy, published.read_karpathy),
}

_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip file or a workbook. Unpack it, or save it as CSV",
    (b"\x1f\x8b",): "compressed. Unpack it, or if it is a shard, add --format webdataset",
    (b"\xff\xd8\xff", b"\x89PNG"): "an image. Name its folder, or the file of captions",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull`",
}


def read_captions(
    listing: Listing, images: ImageFiles, config: DataConfig, quick: bool, exact_only: bool = False
) -> CaptionTable | None:
    """Read the captions in a listing. With `exact_only`, return None rather than guess."""
    if config.format in (None, "fscoco") and (place := published.find_fscoco(listing)):
        return published.read_fscoco(place, listing.root, config)
    if config.format == "xmp":
        if not listing.is_folder:
            raise RaycapError(f"{listing.files[0]}: --format xmp takes the folder of the photos.")
        return sidecars.read_photo_metadata(listing, config)
    if listing.is_folder:
        table = _CaptionFinder(listing, images, config, quick).table(exact_only)
    else:
        table = merge_tables([read_file(file, config, quick) for file in listing.files], listing)
    if table:
        restore_image_names(table)
    return table


def read_file(file: Location, config: DataConfig, quick: bool = False) -> CaptionTable:
    """With `quick`, read only the beginning of a long file, unless it is one JSON document."""
    return _read_file(file, config, quick)


def _read_file(file: Location, config: DataConfig, quick: bool) -> CaptionTable:
    head = file.read_range(0, 32)
    if config.format == "parquet" or (not config.format and head.startswith(PARQUET_MAGIC)):
        return read_parquet(file, config, _QUICK_ROWS if quick else None)
    for marks, what in _NOT_TEXT.items():
        if head.startswith(marks):
            raise NotCaptions(f"{file}: is {what}.")
    if head.startswith(PARQUET_MAGIC):
        raise NotCaptions(f"{file}: is Parquet, not {config.format}.")
    if (size := file.info().size or 0) > _MAX_TEXT_FILE_BYTES:
        limit = f"{_MAX_TEXT_FILE_BYTES >> 30} GiB"
        raise RaycapError(
            f"{file}: is over {limit}. Split it into parts, or use Parquet or shards."
        )
    start = _read_start(file) if quick and size > _QUICK_BYTES else b""
    is_partial = bool(start)
    decoded = decode(start or file.read_bytes(), file, config.encoding)
    text = decoded.text
    if not text or text.isspace():
        raise NotCaptions(f"{file}: is empty.")
    kind = config.format or _text_format(file, text, config)
    if is_partial and kind not in ("csv", "tsv", "jsonl", "flickr"):
        return _read_file(file, config, quick=False)
    table = _read_text(file, text.rpartition("\n")[0] if is_partial else text, kind, config)
    table.is_partial = is_partial
    return table


def _read_start(file: Location) -> bytes:
    """Cut between two characters, in any encoding. The last line may be incomplete."""
    head = file.read_range(0, _QUICK_BYTES)
    while b"\0" in head and any(0xD8 <= byte <= 0xDB for byte in head[-2:]):
        head = head[:-4]  # Half of a UTF-16 surrogate pair.
    return head if b"\0" in head else head[: head.rfind(b"\n") + 1]


def _text_format(file: Location, text: str, config: DataConfig) -> str | None:
    """Detect the format from the content. None stands for JSON of any kind."""
    if json_tables.is_json_lines(text, config):
        return "jsonl"
    if json_tables.is_json(file, text):
        return None
    if published.is_flickr(text, loosely=not has_header(text, config)):
        return "flickr"
    if find_header(text, config):
        return "csv"
    raise UnknownFormat(f"{file}: not a caption file of a known format. {_KNOWN_FORMATS}")


def _read_text(file: Location, text: str, kind: str | None, config: DataConfig) -> CaptionTable:
    if kind in ("csv", "tsv"):
        return read_delimited(file, text, config)
    if kind == "jsonl":
        return json_tables.read_json_lines(file, text, config)
    if kind == "flickr":
        return published.read_flickr(file, text, config)
    try:
        content = json.loads(text, object_pairs_hook=json_tables.keep_repeats)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply." if isinstance(error, RecursionError) else error
        raise RaycapError(f"{file}: not valid JSON: {cause}") from error
    for name, (matches, read) in _JSON_FORMATS.items():
        if kind in (None, name) and matches(content, config):
            return read(file, content, config)
    is_coco_table = kind == "coco" and isinstance(content, dict) and "annotations" in content
    if kind not in (None, "json") and not is_coco_table:
        raise NotCaptions(f"{file}: is not in the format {kind}. Leave --format out.")
    return json_tables.read_json(file, content, config)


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
            apart = None if self.paired else self._texts_apart()
            return apart or sidecars.read_text_files(
                self.listing, self.listing, self.pairs, self.config
            )
        # A JSON file for each image would pass for a table of one row.
        if not exact_only and self._has_json_for_each() and (apart := self._texts_apart()):
            return apart
        # A CSV file beside another caption file is mostly a list of credits or sizes.
        found = self._find(_CAPTION_ENDINGS, MatchLevel.EXACT, 1)
        found = found or self._find(_TABLE_ENDINGS, MatchLevel.EXACT, 1)
        if found or exact_only:
            return found
        beside = None
        if self.paired and not self.config.format:
            beside = sidecars.read_text_files(self.listing, self.listing, self.pairs, self.config)
        unclear_rows = beside and sum(isinstance(x, Ambiguity) for x in beside.problems)
        if beside and 2 * (len(beside.records) + (unclear_rows or 0)) > len(
            pairing.without_masks(self.pairs)
        ):
            beside.warnings += self._unread_warnings(set())
            return beside
        if found := self._find(_ENDINGS, MatchLevel.LIKELY):
            return found
        if damaged := self._damaged():  # A broken caption file is likelier than any guess.
            raise next(iter(damaged.values()))
        found = self._find(_ENDINGS, MatchLevel.GUESSED, test=self._names_images)
        found = found or self._find(_ENDINGS, MatchLevel.INFERRED, test=self._names_images)
        if not self.config.format:
            found = found or self._texts_apart() or beside
        if found:
            return found
        if unclear := [e for e in self.results.values() if isinstance(e, UnclearColumns)]:
            raise unclear[0]
        # A table whose images are missing gives the more useful message.
        if found := self._find(_ENDINGS, MatchLevel.INFERRED):
            return found
        # Last, as it opens every image, and photos often keep the captions of their source.
        if not self.config.format:
            photos = sidecars.read_photo_metadata(self.listing, self.config)
            if photos.records:
                return photos
        raise self._nothing_found()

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
        # Such files may also be an object detector's labels, which are numbers.
        texts = (text for record in table.records.values() for text in record.entry.captions)
        return table if any(re.search(r"[^\W\d]{2}", text) for text in texts) else None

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
            # A model's captions never join the real ones unasked.
            if tables := [t for t in tables if not _has_field(t, "calibrated")] or tables:
                return self._warn_if_generated(self._merge_siblings(tables))
        return None

    def _warn_if_generated(self, table: CaptionTable) -> CaptionTable:
        if _has_field(table, "calibrated") or (self.paired and _has_field(table, "confidence")):
            table.warnings.append(
                f"Read {table.file.name}, which looks like a model's captions. If the real ones "
                "are elsewhere in this folder, name their file, or add --format txt or xmp."
            )
        return table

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
                    if self._is_convincing(table):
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
        return any(map(self._is_convincing, self._tables([file])))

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

    def _tables(self, files: list[Location]) -> Iterator[CaptionTable]:
        for file in files:
            if file not in self.results:
                try:
                    self.results[file] = read_file(file, self.config, self.quick)
                except RaycapError as error:
                    self.results[file] = error
            if isinstance(table := self.results[file], CaptionTable):
                yield table


def _has_field(table: CaptionTable, name: str) -> bool:
    return any(name in first.entry.fields for first in itertools.islice(table.records.values(), 1))


def _candidates(files: list[Location]) -> list[Location]:
    named = [file for file in files if file.name.lower().endswith(_ENDINGS)]
    texts = Counter(file.parent for file in named if file.name.lower().endswith(".txt"))
    return [
        file
        for file in named
        if not _IGNORED.fullmatch(name := file.name.lower())
        if texts[file.parent] <= _MAX_TEXT_FILES or not re.search(r"(?<!\.token)\.txt\Z", name)
    ]
