"""Caption files, a module for each format. The content decides which one reads a file."""

import json

from raycap.data.formats import coco, flickr, jsonl, karpathy
from raycap.data.formats.table import CaptionTable, read_text
from raycap.errors import RaycapError
from raycap.storage import Location

_ENDINGS = (".json", ".jsonl", ".ndjson", ".token.txt", ".token")
_KNOWN = (
    "raycap reads COCO captions JSON, Karpathy's split JSON, Flickr8k's token file, JSON Lines "
    "with `file_name` and `caption` fields, and WebDataset shards."
)


def read_captions(place: Location) -> CaptionTable:
    """Read the caption file at `place`, or the only one in that folder."""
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
    below = (file for child in folder.children() if child.is_dir() for file in _candidates(child))
    return list(filter(None, map(_read, _candidates(folder)))) or list(
        filter(None, map(_read, below))
    )


def _candidates(folder: Location) -> list[Location]:
    def may_hold_captions(name: str) -> bool:
        # Flickr8k ships its captions a second time, lemmatised.
        return name.endswith(_ENDINGS) and not name.startswith(".") and ".lemma." not in name

    return [file for file in folder.children() if may_hold_captions(file.name.lower())]


def _read(file: Location) -> CaptionTable | None:
    text = read_text(file)
    if jsonl.matches(text):
        return jsonl.read(file, text)
    if not text.lstrip().startswith(("{", "[")):
        return flickr.read(file, text) if flickr.matches(text) else None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # JSON Lines, with other fields.
            return None
        raise RaycapError(f"{file}: not valid JSON: {error}") from error
    if coco.matches(content):
        return coco.read(file, content)
    return karpathy.read(file, content) if karpathy.matches(content) else None
