"""A folder may hold captions in several places. raycap reads one, and stops if that loses any.

Another place does no harm if it only repeats the captions, as a CSV export of a JSON file does.
"""

import re
from collections.abc import Iterable

from raycap.data.readers.table import CaptionTable
from raycap.data.samples import Entry
from raycap.errors import RaycapError
from raycap.storage import Location
from raycap.text.tokens import normalise

COMPARED_IMAGES = 1000
# What a source is, and how to choose it.
TEXT_FILES = "the images' text files", "add --format txt"
SHARDS = "the shards", "add --format webdataset"


def is_results_file(file: Location) -> bool:
    """Whether it is named as a model's COCO results are. Flickr30k's results.csv is people's."""
    return bool(re.search(r"(result|pred(iction)?)s?(?![a-z]).*\.json$", file.name.lower()))


def adds_captions(entries: Iterable[Entry], table: CaptionTable) -> bool:
    """Whether `entries` have a text that `table` lacks. Images may be named differently."""
    wanted = {_words(text) for entry in entries for text in entry.captions + entry.paragraphs}
    if table.is_partial:
        return False
    for record in table.records.values():
        if not wanted:
            break
        texts = record.entry.captions + record.entry.paragraphs
        lines = (line for text in texts if "\n" in text for line in text.splitlines())
        wanted.difference_update(map(_words, [*texts, *lines, " ".join(texts)]))
    return bool(wanted)


def _words(text: str) -> str:
    return "".join(normalise(text))


def seems_to_hold_captions(file: Location) -> bool:
    """For a JSON file that is too large to parse: judged by its name and its beginning."""
    keys = rb'"(caption|sentence|paragraph|description|conversation)s?"\s*:'
    return "caption" in file.name.lower() or bool(re.search(keys, file.read_range(0, 1 << 20)))


def two_sources(root: Location, one: tuple[str, str], other: tuple[str, str]) -> RaycapError:
    return RaycapError(
        f"{root}: holds captions in {one[0]}, and others in {other[0]}. For the first, {one[1]}. "
        f"For the second, {other[1]}. A pattern such as '{{a.csv,b/*.json}}' reads several files."
    )


def as_source(file: Location, root: Location) -> tuple[str, str]:
    if file == root:
        return "several caption files", "give a pattern for them as DATA"
    images = "" if file.parent == root else f", with --images {root}"
    return file.relative_to(root), f"give {file} as DATA{images}"
