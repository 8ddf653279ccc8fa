"""Who wrote a caption. A text is a model's if a stamp matches it, and otherwise a person's.

A stamp is made with each caption of a model. It travels in a table's `stamp` column and in XMP.
It is also noted in the hidden folder `.raycap` beside a table, a sidecar or a copy, before the text
is written there. So an edit needs no bookkeeping: the stamp no longer matches.
"""

import contextlib
import csv
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

from raycap.errors import RaycapError
from raycap.plaintext import NotText, decode_text, detect_encoding
from raycap.storage import Location, fingerprint
from raycap.storage.journal import Journal
from raycap.storage.remote import TransientError

RECORD_FOLDER = ".raycap"
PICTURE_DIGITS = 12  # A stamp knows its image by the start of the file's SHA-256.
_OF_IMAGES, _OF_TABLE = "authors.jsonl", "rows-of-"
# The letter in front keeps a spreadsheet from taking it for a number.
_STAMP = re.compile(r"m-([0-9a-f]*)-([0-9a-f]*)-([0-9a-f]*)((?:-[0-9a-f]{10})+)")
_STAMP_BYTES = re.compile(_STAMP.pattern.encode())
_GAPS = re.compile(r"[\s\x00-\x1f\ufeff\ufffe\uffff]+")
# In which spreadsheets save "CSV": those of Windows, and of the Mac and MS-DOS.
_CODE_PAGES = (
    *(f"cp{number}" for number in (1252, 1250, 1251, *range(1253, 1259), 874, 932, 936, 949, 950)),
    *("mac_roman", "mac_latin2", "mac_cyrillic", "cp850", "cp437", "cp852", "cp866"),
)
_TELLING_ROWS, _TELLING_BYTES = 100, 10_000  # How many rows are tried, and the longest.

# A rejected caption is a model's too.
Author = Literal["model", "rejected", "person"]


def picture_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:PICTURE_DIGITS]


@functools.lru_cache(maxsize=16)  # A row's caption is asked about several times running.
def text_digest(text: str) -> str:
    """Blind to what editors and formats change unasked: spaces, line ends and Unicode's forms."""
    plain = re.sub(r"\?+", "?", _GAPS.sub(" ", unicodedata.normalize("NFC", text)).strip())
    return hashlib.sha256(plain.encode(errors="surrogatepass")).hexdigest()[:10]


def spellings(text: str) -> list[str]:
    """The text, and what a code page leaves of it: a ? or the bare letter for what it lacks."""
    if text.isascii():
        return [text]
    text = unicodedata.normalize("NFC", text)
    lossy = text.encode("cp1252", "replace").decode("cp1252")
    bare = (unicodedata.normalize("NFD", char)[0] for char in text)
    fitted = (
        x if kept == "?" and x.isascii() else kept for x, kept in zip(bare, lossy, strict=True)
    )
    return [text, lossy, "".join(fitted), text.encode("ascii", "replace").decode()]


def keywords_digest(keywords: Iterable[str]) -> str:
    """Of their ASCII letters alone, which every encoding and separator leaves as they are."""
    return fingerprint(re.sub(r"[^a-zA-Z0-9]", "", "".join(keywords)))[:6]


@dataclass(frozen=True, slots=True)
class Stamp:
    """Digests of a caption and of what it was made from. One that is not known is empty."""

    picture: str
    maker: str  # The model and its settings.
    keywords: str
    texts: tuple[str, ...]  # The caption in each of its spellings.

    @classmethod
    def of(
        cls, text: str, keywords: Sequence[str] | None = None, picture: str = "", maker: str = ""
    ) -> Self:
        listed = "" if keywords is None else keywords_digest(keywords)
        return cls(picture, maker, listed, ()).also(text)

    @classmethod
    def parse(cls, cell: object) -> Self | None:
        found = _STAMP.fullmatch(cell.strip().lower()) if isinstance(cell, str) else None
        return cls(found[1], found[2], found[3], tuple(found[4].split("-")[1:])) if found else None

    def __str__(self) -> str:
        return "-".join(["m", self.picture, self.maker, self.keywords, *self.texts])

    def also(self, text: str) -> Self:
        """The stamp, matching this form of its caption too."""
        digests = (*self.texts, *map(text_digest, spellings(text)))
        return replace(self, texts=tuple(dict.fromkeys(digests)))

    def matches(self, text: str) -> bool:
        return text_digest(text) in self.texts


def stamped_code_page(table: bytes) -> str | None:
    """The code page in which a table's captions match their stamps. None leaves it to detection.

    Read in a wrong one, a model's captions would pass for corrections.
    """
    if not _STAMP_BYTES.search(table):  # Most files have none, and may be too large to copy.
        return None
    with contextlib.suppress(UnicodeDecodeError):
        table.decode()
        return None
    lines = (x for x in table.splitlines() if len(x) <= _TELLING_BYTES and not x.isascii())
    sample = list(itertools.islice(filter(_STAMP_BYTES.search, lines), _TELLING_ROWS))
    matches = {
        codec: sum(_has_stamped_cell(line.decode(codec, "replace")) for line in sample)
        for codec in _CODE_PAGES
    }
    if not (most := max(matches.values())):
        return None
    best = [codec for codec in _CODE_PAGES if matches[codec] == most]
    with contextlib.suppress(NotText):  # Those may still differ in the letters of a correction.
        if (detected := detect_encoding(table, "")) in best:
            return detected
    return best[0]


def _has_stamped_cell(line: str) -> bool:
    stamp = Stamp.parse(found[0]) if (found := _STAMP.search(line)) else None
    cells = (cell for x in ",;\t" for cell in next(csv.reader([line], delimiter=x)))
    return bool(stamp and any(not x.isascii() and text_digest(x) == stamp.texts[0] for x in cells))


@dataclass(frozen=True, slots=True)
class Note:
    """A line of a record. Of several about the same words for the same image, the last holds."""

    image: str
    author: Author
    stamp: Stamp
    version: str = ""  # The image's size and time, which spare reading it again.
    keywords: tuple[str, ...] = ()  # Those that raycap added with the caption.
    origin: str = ""  # The table and row that a person's words came from.
    is_saved: bool = False  # Its table had this row, so a missing row has been deleted.

    def as_line(self) -> bytes:
        fields = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        return json.dumps(fields | {"stamp": str(self.stamp)}).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytearray) -> Self:
        fields = dict(json.loads(line))
        stamp, keywords = Stamp.parse(fields.get("stamp")), tuple(fields.get("keywords", ()))
        is_named = isinstance(fields.get("image"), str)
        if not (is_named and stamp and fields.get("author") in get_args(Author)):
            raise ValueError("its image, its stamp or its author is missing")
        fields.update(stamp=stamp, keywords=keywords)
        return cls(**fields)


class Existing(NamedTuple):
    """A caption that an image has."""

    text: str
    file: Location  # That holds it.
    note: Note | None = None

    @property
    def is_models(self) -> bool:
        return bool(self.note and self.note.author != "person")


class AuthorRecord:
    """The notes about one folder's sidecars and copies, or about one table's rows."""

    def __init__(self, file: Location) -> None:
        self.journal = Journal(file)
        self.latest: dict[str, Note] = {}  # By image.
        self._by_image: dict[str, dict[str, Note]] = {}  # Then by the digest of the text.
        self.by_text: dict[str, dict[str, Note]] = {}  # Then by picture, and by the name's stem.
        if _may_exist(file):
            self.refresh()

    @classmethod
    def of_folder(cls, folder: Location) -> Self:
        return cls(folder / RECORD_FOLDER / _OF_IMAGES)

    @classmethod
    def of_table(cls, table: Location) -> Self:
        """Each table has its own: a model may write the very words of a reference beside it."""
        return cls(table.parent / RECORD_FOLDER / f"{_OF_TABLE}{table.name}.jsonl")

    def of_other_tables(self) -> list["AuthorRecord"]:
        own = self.journal.file
        files = own.parent.children() if _may_exist(own) else []
        tables = (x for x in files if x.name.startswith(_OF_TABLE) and x.name.endswith(".jsonl"))
        return [AuthorRecord(file) for file in tables if file != own]

    def refresh(self) -> None:
        file = self.journal.file
        if not (start := self.journal.refresh()):
            self.latest, self._by_image, self.by_text = {}, {}, {}
        for line in filter(bytearray.strip, self.journal.content[start:].splitlines()):
            try:
                self._index(Note.from_line(line))
            except (ValueError, TypeError, RecursionError) as error:
                raise RaycapError(
                    f"{file}: says which captions a model wrote, and has a damaged line: "
                    f"{line[:80].decode(errors='replace')!r}. Restore it, or delete that line."
                ) from error

    def add(self, notes: Iterable[Note]) -> None:
        """Hold the folder's lock, and call `refresh` first."""
        new = [x for x in notes if self.notes(x.image).get(x.stamp.texts[0]) != x]
        self.journal.append(b"".join(note.as_line() for note in new))
        for note in new:
            self._index(note)

    def notes(self, image: str) -> dict[str, Note]:
        return self._by_image.get(image, {})

    def find(self, image: str, text: str) -> Note | None:
        return self.notes(image).get(text_digest(text)) if image in self._by_image else None

    def is_rejected(self, image: str, stamp: Stamp) -> bool:
        note = self.notes(image).get(stamp.texts[0])
        return bool(note and note.author == "rejected")

    def _index(self, note: Note) -> None:
        self.latest[note.image] = note
        keys = filter(None, [note.stamp.picture, _stem(note.image)])
        by_key = dict.fromkeys(keys, note)
        for digest in note.stamp.texts:
            self._by_image.setdefault(note.image, {})[digest] = note
            self.by_text.setdefault(digest, {}).update(by_key)


class Authors:
    """Finds the note about a caption of an image, even if the image was renamed or moved."""

    def __init__(self, files: Iterable[Location] = ()) -> None:
        """The records among `files`, a listing, are searched for images that were moved."""
        self._records: dict[Location, AuthorRecord] = {}
        self._above: Callable[[Location], list[AuthorRecord]] = functools.cache(self._records_above)
        marked = {x.parent.parent for x in files if f"/{RECORD_FOLDER}/{_OF_IMAGES}" in x.uri}
        self._listed: dict[str, dict[str, Note]] = {}
        for folder in sorted(marked):
            for digest, notes in self.record(folder).by_text.items():
                self._listed.setdefault(digest, {}).update(notes)

    def record(self, folder: Location) -> AuthorRecord:
        if folder not in self._records:
            self._records[folder] = AuthorRecord.of_folder(folder)
        return self._records[folder]

    def knows_of(self, folder: Location) -> bool:
        return bool(self.record(folder).latest or self._above(folder) or self._listed)

    def note(self, image: Location, text: str) -> Note | None:
        if not self.knows_of(image.parent):
            return None
        own, above = self.record(image.parent), self._above(image.parent)
        digest = text_digest(text)
        indexes = (own.by_text, *(record.by_text for record in above), self._listed)
        found = [index.get(digest, {}) for index in indexes]
        # 1.txt stays the model's when 1.png is converted to 1.jpg, or is joined by it.
        if note := own.notes(image.name).get(digest) or found[0].get(_stem(image.name)):
            return note
        picture = picture_digest(image.read_bytes()) if any(found) and image.is_file() else ""
        return next((notes[picture] for notes in found if picture in notes), None)

    def in_xmp(
        self, image: Location, file: Location, texts: list[str], carried: Stamp | None
    ) -> list[Existing]:
        """`carried` is the stamp in the XMP. The record may know of an approval or a rejection."""
        found = []
        for text in texts:
            note = self.note(image, text)
            is_carried = carried and carried.matches(text)
            if carried and is_carried and not note:
                note = Note(image.name, "model", carried)
            elif carried and is_carried and note and note.stamp.picture != carried.picture:
                note = replace(note, stamp=carried, version="")  # The note is ahead of the file.
            found.append(Existing(text, file, note))
        return found

    def in_text(self, image: Location, file: Location, content: bytes) -> list[Existing]:
        """The lines of a text file, or its whole text if an editor has only wrapped that."""
        try:
            text = decode_text(content, file)
        except NotText:  # One line is little to tell a code page by.
            text = content.decode("cp1252", "surrogateescape")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if len(lines) > 1 and (note := self.note(image, text)):
            return [Existing(" ".join(lines), file, note)]
        return [Existing(line, file, self.note(image, line)) for line in lines]

    def _records_above(self, folder: Location) -> list[AuthorRecord]:
        if not folder.is_local or folder.parent == folder:
            return []
        with contextlib.suppress(RaycapError):  # It may be another user's.
            if (record := self.record(folder.parent)).latest:
                return [record, *self._above(folder.parent)]
        return self._above(folder.parent)


def _may_exist(record: Location) -> bool:
    """Nothing is delivered to a web server, nor to a bucket that may not be listed."""
    if record.scheme in ("http://", "https://", "hf://"):
        return False
    try:
        return record.parent.is_dir()
    except RaycapError as error:
        if record.is_local or isinstance(error.__cause__, TransientError):
            raise
        return False


def _stem(name: str) -> str:
    """With its dot, so that it cannot be taken for a digest."""
    return name[: name.rfind(".") + 1] or f"{name}."
