"""The rows of results in JSON, CSV or plain lines, and their columns for image and caption.

A dataset's rules will not do: beside `prediction`, a column called `caption` is the reference.
"""

import ast
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raycap.data.images import has_image_extension
from raycap.data.readers import delimited
from raycap.data.readers.json_tables import RepeatingObject, keep_repeats, numbered_cells
from raycap.errors import RaycapError
from raycap.progress import say

Row = dict[str, Any]
Rows = list[tuple[str, Row]]  # Each with its place in the file, for messages.
_IMAGE_FLAG, _CAPTION_FLAG = "--results-image-column", "--results-caption-column"
EXPECTED = 'COCO results are a list of {"image_id": …, "caption": "…"}.'

# Matched against names in lower case without spaces and punctuation, likeliest first.
_IMAGES = (
    r"imageids?",
    r"(img|photo|picture|coco|flickr)ids?",
    r"(image|img|photo|picture|pic|file)s?(file)?(name|path)?s?|paths?",
    r"(question|sample|item|data|u)?ids?|keys?|names?",
    r"(image|img)?urls?",
)
_TEXT = r"(cap|caption|text|sentence|description|paragraph|answer|output|response)s?"
_PREDICTED = (
    r"(pred|predict|predicted|prediction|gen|generated|generation|hyp|hypothesis|candidate)s?"
)
_PREDICTIONS = (
    rf"(model)?{_PREDICTED}({_TEXT})?|{_TEXT}{_PREDICTED}|(model|output){_TEXT}|hypotheses",
    r"(output|response|result|completion)s?",
)
_CAPTIONS = (r"(image|img)?captions?(text)?", _TEXT)
_NEVER_CAPTIONS = re.compile(
    r"(^|[\W_])(refs?|gts?|gold|true)($|[\W\d_])"
    r"|reference|truth|target|label|human|prompt|question|instruction|input|error|model$",
    re.IGNORECASE,
)

_WRAPPER = re.compile(
    r"(result|pred|prediction|caption|output|generation|row|record|item|sample|image)s?"
    r"|res|data|train|val|validation|test",
    re.IGNORECASE,
)
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class ResultsOptions:
    """What the user states about a results file. What is None is detected."""

    image_column: str | None = None
    caption_column: str | None = None
    encoding: str | None = None


def _names_image(names: Iterable[str], options: ResultsOptions) -> bool:
    return bool(_named(names, options.image_column, _IMAGES))


def _names_caption(names: Iterable[str], options: ResultsOptions) -> bool:
    return bool(_named(names, options.caption_column, _PREDICTIONS + _CAPTIONS))


def _looks_like_id(text: str) -> bool:
    return has_image_extension(text) or (" " not in text and any(map(str.isdigit, text)))


def choose_columns(
    file: object, rows: list[Row], options: ResultsOptions, is_json: bool
) -> tuple[str, str]:
    """The image's column and the caption's, from a sample of flat rows."""
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            column = cells.setdefault(name, [])
            if value is not None:
                column.append(value)

    def only(found: list[str], stated: str | None, what: str, flag: str) -> str:
        # Columns with the same content leave nothing to choose.
        others = [name for name in found if cells[name] != cells[found[0]]]
        if found and not others:
            return found[0]
        if found:
            cause = f"'{found[0]}' and '{others[0]}' could both be {what}"
        else:
            cause = f"has no column '{stated}'" if stated else f"entry 0 lacks {what}"
        listed = ", ".join(repr(name[:40]) for name in list(cells)[:20])
        raise RaycapError(f"{file}: {cause}. Choose with {flag} from {listed}. {EXPECTED}")

    image = only(_image_columns(cells, options), options.image_column, "an image_id", _IMAGE_FLAG)
    others = {name: values for name, values in cells.items() if name != image}
    found = _caption_columns(others, options)
    if is_json and image == "image_id" and "caption" in cells and not options.caption_column:
        # COCO's own format, which every other tool reads this way.
        if found and "caption" not in found:
            say(f"Warning: {file}: scoring 'caption', not '{found[0]}'. {_CAPTION_FLAG} chooses.")
        return image, "caption"
    caption = only(found, options.caption_column, "a caption", _CAPTION_FLAG)
    if len(cells) > 2:
        say(f"score: the captions are column '{caption}', and the images '{image}'")
    return image, caption


def _image_columns(cells: dict[str, list[Any]], options: ResultsOptions) -> list[str]:
    if options.image_column:
        return _named(cells, options.image_column, ())
    usable = {k: v for k, v in cells.items() if v and isinstance(v[0], str | int | float)}
    files = [name for name, v in usable.items() if has_image_extension(str(v[0]).strip())]
    # An `id` beside file names is often the row's number.
    found = _named(usable, None, _IMAGES[:3]) or files or _named(usable, None, _IMAGES[3:])
    is_plain = len(cells) == 2 or "1" in cells
    return found or [name for name in list(cells)[:1] if is_plain and name in usable]


def _caption_columns(cells: dict[str, list[Any]], options: ResultsOptions) -> list[str]:
    if options.caption_column:
        return _named(cells, options.caption_column, ())
    texts = {
        name: [value for value in values if isinstance(value, str | list)]
        for name, values in cells.items()
        if not _NEVER_CAPTIONS.search(name) or _named([name], None, _PREDICTIONS[:1])
    }
    named = _named(filter(texts.get, texts), None, _PREDICTIONS + _CAPTIONS)
    return named or [name for name, values in texts.items() if any(map(_is_prose, values))]


def _is_prose(value: object) -> bool:
    text = str(value).strip()
    return any(map(str.isalpha, text)) and not _looks_like_id(text)


def _named(names: Iterable[str], stated: str | None, patterns: Iterable[str]) -> list[str]:
    """The names equal to `stated`, or else that fit the first pattern that any path or end fits."""
    names = list(names)
    if stated:
        alike = [name for name in names if name.strip().lower() == stated.strip().lower()]
        return [stated] if stated in alike else alike
    whole = {name: re.sub(r"[\W_]", "", name.lower()) for name in names}
    ends = {name: re.sub(r"[\W_]", "", name.rpartition(".")[2].lower()) for name in names}
    matches = (
        [name for name in names if re.fullmatch(pattern, bare[name])]
        for bare in (whole, ends)
        for pattern in patterns
    )
    return next(filter(None, matches), [])


def json_rows(file: object, text: str, options: ResultsOptions) -> Rows:
    values = _values(file, text)
    entries = values if len(values) > 1 else _entries(file, values[0], options)
    rows = []
    for index, entry in enumerate(entries):
        if isinstance(entry, list):
            entry = numbered_cells(entry)
        elif not isinstance(entry, dict):
            entry = {"caption": entry}
        elif len(entry) == 1 and _looks_like_id(*entry):
            entry = _keyed(*next(iter(entry.items())))
        rows.append((f"entry {index}", entry))
    return rows


def _values(file: object, text: str) -> list[Any]:
    """One value, or those of JSON Lines, which may also be indented."""
    decoder = json.JSONDecoder(object_pairs_hook=keep_repeats)
    values = []
    end = 0
    try:
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise RaycapError(f"{file}: not valid JSON: {cause}.") from error
    return values


def _entries(file: object, content: Any, options: ResultsOptions) -> list[Any]:
    while isinstance(content, dict):
        if isinstance(content.get("annotations"), list):
            return _annotations(content["annotations"], content.get("images"))
        if (rows := _by_column(content, options)) is not None:
            return rows
        if not (names := _wrappers(content, options)):
            break
        if len(names) > 1:
            raise RaycapError(
                f"{file}: '{names[0]}' and '{names[1]}' could both hold the results. "
                "Save one of them in a file of its own."
            )
        content = content[names[0]]
    if isinstance(content, RepeatingObject):
        [(image, _)] = Counter(key for key, _ in content.pairs).most_common(1)
        raise RaycapError(f"{file}: image {image} has two captions. Keep one for each image.")
    if isinstance(content, dict):
        return [_keyed(*pair) for pair in content.items()]
    return content if isinstance(content, list) else []


def _annotations(annotations: list[Any], images: Any) -> list[Any]:
    """A whole COCO file may number its images differently, so their names are safer."""
    listed = (x for x in images if isinstance(x, dict)) if isinstance(images, list) else ()
    names = {str(x.get("id")): x["file_name"] for x in listed if x.get("file_name")}
    return [
        row | {"image_id": names[key], "id": key}
        if isinstance(row, dict) and (key := str(row.get("image_id"))) in names
        else row
        for row in annotations
    ]


def _wrappers(content: Row, options: ResultsOptions) -> list[str]:
    """The keys under which all the results may lie, as opposed to one image's."""

    def is_table(value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, dict) and _names_image(first, options)

    def is_one_result(value: Any) -> bool:
        """An image may be called `train`."""
        first = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(first, dict):
            return _names_caption(first, options) and not _names_image(first, options)
        return not isinstance(first, list)

    words = [name for name in content if not _looks_like_id(name)]
    named = [name for name in words if _WRAPPER.fullmatch(name)]
    tables = [name for name in words if is_table(content[name])]
    if wrappers := [name for name in named if not is_one_result(content[name])]:
        return wrappers
    return tables if len(tables) == 1 else []


def _by_column(content: Row, options: ResultsOptions) -> list[Row] | None:
    """Rows from an object whose keys are columns: a single row, or what pandas writes."""
    names, data = content.get("columns"), content.get("data")
    if isinstance(names, list) and isinstance(data, list):
        cells = (row if isinstance(row, list) else [] for row in data)
        return [dict(zip(map(str, names), row, strict=False)) for row in cells]
    words = [name for name in content if not _looks_like_id(name)]
    if not (_names_image(words, options) and _names_caption(words, options)):
        return None
    columns = {
        name: dict(enumerate(value)) if isinstance(value, list) else value
        for name, value in content.items()
        if isinstance(value, list | dict)
    }
    if not _names_image(columns, options):
        return [content]
    rows: dict[object, Row] = {}
    for name, column in columns.items():
        for index, cell in column.items():
            rows.setdefault(index, {})[name] = cell
    return list(rows.values())


def _keyed(key: str, value: Any) -> Row:
    one = value[0] if isinstance(value, list) and len(value) == 1 else value
    return {"key": key} | (one if isinstance(one, dict) else {"caption": value})


def text_rows(file: object, text: str, options: ResultsOptions) -> Rows:
    lines = text.split("\n")
    filled = (pair for pair in enumerate(lines) if pair[1].strip(f' "{delimited.DELIMITERS}'))
    first = [
        (index, line[: 1 << 16]) for index, line in itertools.islice(filled, delimited.FIRST_LINES)
    ]
    for (index, line), delimiter in itertools.product(first, delimited.DELIMITERS):
        names = [name.strip() for name in delimited.split_line(line, delimiter)]
        is_header = _names_image(names, options) and _names_caption(names, options)
        if is_header and not all(map(str.isdecimal, names)):
            return _with_header(file, lines, index + 1, delimiter, names, options)
    for place, (index, line) in enumerate(first):
        if not (delimiter := _delimiter(line)):
            continue
        # A header with other names than the usual is the line above the first id.
        for above, header in first[max(place - 1, 0) : place]:
            names = [name.strip() for name in delimited.split_line(header, delimiter)]
            if delimiter != " " and sum(map(bool, names)) > 1:
                return _with_header(file, lines, above + 1, delimiter, names, options)
        return _without_header(file, lines, index, delimiter)
    if first and all("\t" in line for _, line in first):
        return _without_header(file, lines, 0, "\t")
    raise RaycapError(
        f"{file}: holds no results, as no line begins with an image's id or name. {EXPECTED} "
        f"For a table, name its columns with {_IMAGE_FLAG} and {_CAPTION_FLAG}."
    )


def _delimiter(line: str) -> str:
    """What follows the id that the line begins with. Empty if it begins with none."""
    for delimiter in sorted((d for d in delimited.DELIMITERS if d in line), key=line.index):
        cell = "".join(delimited.split_line(line, delimiter)[:1]).strip()
        if _looks_like_id(cell) and (delimiter == "\t" or "\t" not in line):
            return delimiter
    words = line.split(maxsplit=1)
    return " " if words[1:] and _looks_like_id(words[0]) else ""


def _with_header(
    file: object,
    lines: list[str],
    start: int,
    delimiter: str,
    names: list[str],
    options: ResultsOptions,
) -> Rows:
    while not names[-1]:  # A spreadsheet pads the header to its widest row.
        names.pop()
    if len(set(filter(None, names))) < sum(map(bool, names)):
        raise RaycapError(f"{file}:{start}: two columns have the same name. Rename one.")
    image = next((at for at, name in enumerate(names) if _names_image([name], options)), 0)
    rows = []
    is_escaped = delimited.has_escaped_formulas(names)
    for number, cells in _cells(file, lines, start, delimiter, image):
        if cause := delimited.surplus_cells(cells, names, delimiter):
            raise RaycapError(f"{file}:{number}: {cause}.")
        values = map(_parsed, map(delimited.unescape_formula, cells) if is_escaped else cells)
        rows.append((f"line {number}", dict(zip(names, values, strict=False))))
    return rows


def _without_header(file: object, lines: list[str], start: int, delimiter: str) -> Rows:
    """The columns are called 1, 2 and so on."""
    if delimiter == " ":
        numbered = enumerate(lines[start:], start + 1)
        rows = [(number, line.split(maxsplit=1)) for number, line in numbered if line.strip()]
    else:
        rows = _cells(file, lines, start, delimiter, 0)
    # Rows of unequal width have captions that hold the delimiter, without quotes.
    is_ragged = len({len(cells) for _, cells in rows}) > 1 and delimiter != "\t"
    found = []
    for number, (image, *cells) in rows:
        if is_ragged and cells[1:] and not lines[number - 1].endswith(delimiter):
            cells = [lines[number - 1].partition(delimiter)[2]]
        row = [image, *map(_parsed, cells or [""])]
        found.append((f"line {number}", numbered_cells(row)))
    return found


def _cells(
    file: object, lines: list[str], start: int, delimiter: str, image: int
) -> list[tuple[int, list[str]]]:
    rows = []
    for number, cells in delimited.read_rows(
        lines, start, delimiter, delimited.StrayQuoteDetector(delimiter, image)
    ):
        if cells is None:
            raise RaycapError(f"{file}:{number}: {delimited.UNPAIRED_QUOTES}.")
        if any(map(str.strip, cells)):
            rows.append((number, cells))
    return rows


def _parsed(cell: str) -> Any:
    """pandas writes the list that `batch_decode` returns as ['a dog']."""
    if len(cell) < 1 << 16 and re.fullmatch(r"""\[\{?['"].*\]""", cell, re.DOTALL):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell
