"""Flickr8k's token file, `image.jpg#0<TAB>caption`, with the split lists beside it."""

import re

from raycap.data.formats.table import CaptionTable, numbered_lines, read_text
from raycap.data.samples import BadSample, Entry, Problem, split_named
from raycap.errors import RaycapError
from raycap.storage import Location

_LINE = re.compile(r"\s*([^\t]+?)#\d+\s*\t(.*)")
_SPLIT_LIST = re.compile(r"flickr.*\.(train|dev|test)images\.txt", re.IGNORECASE)


def matches(text: str) -> bool:
    return any(_LINE.match(line) for line in text[:4096].split("\n")[:10])


def read(file: Location, text: str) -> CaptionTable:
    table = CaptionTable(file, "Flickr token file")
    splits = _read_split_lists(file.parent)
    for number, line in numbered_lines(text):
        with table.row(where := f"{file}:{number}"):
            if not (match := _LINE.match(line)):
                raise BadSample("expected image.jpg#0, a tab and a caption")
            name, caption = match.groups()
            table.add(Entry(name, name, [caption.strip()], splits.get(name)), where)
    table.problems += [
        Problem(str(file), f"{name} is listed for {split} but has no caption")
        for name, split in splits.items()
        if name not in table.records
    ]
    # Published scores train on the listed images alone.
    table.only_listed = "train" in splits.values()
    return table


def _read_split_lists(folder: Location) -> dict[str, str]:
    splits: dict[str, str] = {}
    for file in folder.children():
        if not (match := _SPLIT_LIST.fullmatch(file.name)):
            continue
        split = str(split_named(match[1]))
        for number, line in numbered_lines(read_text(file)):
            if (other := splits.setdefault(line.strip(), split)) != split:
                raise RaycapError(
                    f"{file}:{number}: {line.strip()} is also listed for {other}. "
                    "Keep each image in one list."
                )
    return splits
