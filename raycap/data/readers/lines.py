"""Lines of an id and a text that are no CSV: Flickr's `1.jpg#0<TAB>text`, and `1.jpg text`."""

import re
from collections.abc import Callable

from raycap.data.image_names import is_image_name
from raycap.data.readers.rows import PlacedRows, Rows, TableOptions, first_lines, numbered_lines
from raycap.data.readers.table import MatchLevel
from raycap.data.readers.values import is_prose, mostly
from raycap.data.samples import BadSample
from raycap.storage import Location

TOKEN_FILE, IDS_AND_TEXTS = "Flickr token file", "ids and captions"

_TOKEN_LINE = re.compile(r"\s*+(?P<name>[^\t]+?)(?:#[a-z]{2,4})?#\d+\s*(?P<gap>\t)(?P<text>.*)")
# The same line after a spreadsheet or an editor has changed its delimiter and quotes.
_RESAVED_LINE = re.compile(
    r'\s*+"?(?P<name>[^\t"]+?\.\w{3,4}(?:\.\d)?)#\d+"? *(?P<gap>[\t,;| ])(?P<text>.*)'
)
# An id without spaces. The text follows a space, or the caption's number and any delimiter.
_ID_LINE = re.compile(
    r'\s*+"?(?P<name>[^\s",;|#]+?):?'
    r'(?:(?:#[a-z]{2,4})?#\d+"? *(?P<gap>[\t,;| ])|[ \xa0](?![,;|\t])|$)(?P<text>.*)'
)
# A file name may hold spaces, as its extension shows where it ends.
_NAME_LINE = re.compile(
    r'\s*+(?P<name>[^\t",;|]{1,255}?\.\w{3,4}):?(?P<gap>)(?: ++(?![,;|])|$)(?P<text>[^\t]*)$'
)
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

_Parser = Callable[[str], re.Match[str] | None]


def is_token_file(text: str) -> bool:
    return any(map(_TOKEN_LINE.match, _start(text)))


def has_several_texts(text: str) -> bool:
    """Whether a third column holds prose, so that the captions' column has to be chosen."""
    return mostly(_start(text), lambda line: any(map(is_prose, line.split("\t")[2:])))


def has_ids_and_texts(text: str) -> bool:
    start = _start(text)
    return any(map(_RESAVED_LINE.match, start)) or mostly(start, _starts_with_id)


def read_lines(file: Location, text: str, options: TableOptions) -> Rows:
    """The columns are called 1 and 2."""
    start = _start(text)
    parse: _Parser = _token_line
    if any(map(parse, start)):
        kind, expected = TOKEN_FILE, "image.jpg#0, a tab"
        match = MatchLevel.EXACT if is_token_file(text) else MatchLevel.LIKELY
    else:
        kind, expected, match = IDS_AND_TEXTS, "an id, a space", MatchLevel.INFERRED
        parse = _name_line if mostly(start, _name_line) else _ID_LINE.match
    filled = (pair for pair in numbered_lines(text) if pair[1].strip(' \t,;|"'))
    lines = [(number, _cells(parse(line))) for number, line in filled]
    has_third_column = all("\t" in cells[1] for _, cells in lines if cells)
    are_quoted = _are_quoted([cells[1] for _, cells in lines if cells], has_third_column)

    def read(_: object) -> PlacedRows:
        for number, cells in lines:
            if not cells:
                yield f"{file}:{number}", BadSample(f"expected {expected} and a caption")
                continue
            name, caption = cells
            if has_third_column:
                caption = caption.partition("\t")[0]
            if are_quoted and (inside := _QUOTED.fullmatch(caption)):
                caption = inside[1].replace('""', '"').strip()
            yield f"{file}:{number}", {"1": name, "2": caption}

    return Rows(file, kind, options, read, ["1", "2"], match)


def _start(text: str) -> list[str]:
    return first_lines(text[:4096], 10)


def _token_line(line: str) -> re.Match[str] | None:
    return _TOKEN_LINE.match(line) or _RESAVED_LINE.match(line)


def _name_line(line: str) -> re.Match[str] | None:
    match = _NAME_LINE.match(line)
    return match if match and is_image_name(match["name"]) else None


def _cells(match: re.Match[str] | None) -> tuple[str, str] | None:
    """A spreadsheet pads a line with its delimiter."""
    return (
        (match["name"], match["text"].strip().rstrip(match["gap"] or "").strip()) if match else None
    )


def _starts_with_id(line: str) -> bool:
    if (named := _name_line(line)) and named["text"]:
        return True
    if not (match := _ID_LINE.match(line)) or match["gap"]:
        return bool(match)
    # In `1 (2).jpg,a dog`, the space is part of a table's first cell.
    is_table = "\t" in line or re.search(r"\.\w{3,4}\"?[,;|]", match["text"])
    if is_table or not re.search(r"[^\W\d]", match["text"]):
        return False
    return is_image_name(match["name"]) or bool(re.search(r"\d", match["name"]))


def _are_quoted(texts: list[str], has_third_column: bool) -> bool:
    """Whether the quotes are CSV quoting: around every caption, or around those that need them."""
    captions = (text.partition("\t")[0] if has_third_column else text for text in texts)
    marked = [caption for caption in captions if '"' in caption]
    if not marked or not all(map(_QUOTED.fullmatch, marked)):
        return False
    return len(marked) == len(texts) or all(re.search(r'""|[\t,;|]', one) for one in marked)
