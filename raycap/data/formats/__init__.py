"""Caption files, a module for each format. The content decides which one reads a file."""

import json

from raycap.data.formats import coco, delimited, flickr, fscoco, jsonl, karpathy, stanford
from raycap.data.formats.table import CaptionTable, read_text
from raycap.errors import RaycapError
from raycap.storage import Location

_ENDINGS = (".json", ".jsonl", ".ndjson", ".token.txt", ".token")
_TABLE_ENDINGS = (".csv", ".tsv")
_KNOWN = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr8k's token file, FS-COCO, "
    "Stanford paragraphs, WebDataset shards, and JSON Lines, CSV or TSV with a `file_name` column "
    "and a `caption` or `paragraph` column."
)


def read_captions(place: Location) -> CaptionTable:
    """Read the caption file at `place`, or the only one in that folder."""
    if fscoco.matches(place):
        return fscoco.read(place)
    if not place.is_dir():
        if table := _read(place):
            return table
        raise RaycapError(f"{place}: not a caption file of a known format. {_KNOWN}")
    tables = tables_in(place)
    if not tables:
        raise RaycapError(f"{place}: holds no caption file and no shards. {_KNOWN}")
    if len(tables) > 1:
        names = ", ".join(table.file.relative_to(place) for table in tables[:5])
        raise RaycapError(f"{place}: holds several caption files ({names}). Name one of them.")
    return tables[0]


def tables_in(folder: Location) -> list[CaptionTable]:
    """The caption files in a folder, or failing that, in the folders just below it."""
    # A CSV file beside another caption file is mostly a list of credits or sizes.
    for endings in (_ENDINGS, _TABLE_ENDINGS):
        below = (
            t for child in folder.children() if child.is_dir() for t in _tables(child, endings)
        )
        if tables := _tables(folder, endings) or list(below):
            return tables
    return []


def _tables(folder: Location, endings: tuple[str, ...]) -> list[CaptionTable]:
    def may_hold_captions(name: str) -> bool:
        # Flickr8k ships its captions a second time, lemmatised.
        return name.endswith(endings) and not name.startswith(".") and ".lemma." not in name

    files = (file for file in folder.children() if may_hold_captions(file.name.lower()))
    return list(filter(None, map(_read, files)))


def _read(file: Location) -> CaptionTable | None:
    text = read_text(file)
    if jsonl.matches(text):
        return jsonl.read(file, text)
    if not text.lstrip().startswith(("{", "[")):
        if flickr.matches(text):
            return flickr.read(file, text)
        return delimited.read(file, text) if delimited.matches(text) else None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # JSON Lines, with other fields.
            return None
        raise RaycapError(f"{file}: not valid JSON: {error}") from error
    if coco.matches(content):
        return coco.read(file, content)
    if stanford.matches(content):
        return stanford.read(file, content)
    return karpathy.read(file, content) if karpathy.matches(content) else None
