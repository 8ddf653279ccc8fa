"""Choose a table's image and caption columns (by flag, name or content), and read its rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.samples import BadSample, Entry, caption_list, parse_split, split_field, tag_list
from raycap.data.sources.formats.table import CaptionTable, MatchLevel, NotCaptions

IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
CAPTION_COLUMNS = ("captions", "caption", "sentences", "sentence", "text")
PARAGRAPH_COLUMNS = ("paragraphs", "paragraph")
SAMPLE_ROWS = 200
# Matched against column names without spaces and punctuation, likeliest first.
_LIKELY_IMAGES = (
    r"(image|img|photo|picture|pic|file)s?(file)?(name|path)?",
    r"(image|img|photo|picture|coco|flickr)id",
    r"key|id|name",  # Often a row's number, or a title.
)
_LIKELY_CAPTIONS = (
    r"(image|img|photo)?captions?(text)?|(sentences?)?raw",
    r"(image|img|photo)?desc(riptions?)?|comments?|alt(text)?|txt|prompt",
)
_NUMBERED = r"(caption|sentence|text|comment|description)s?\d+"
# SketchyScene restarts its numbering in each split's folder.
_SKETCHY_SCENE = re.compile(r"(?:(?:.*/)?(\w+)/DRAWING_GT/)?L0_sample\d+\.png")
Row = dict[str, Any]
_Cells = dict[str, list[Any]]  # The values of each column, in a sample of rows.


@dataclass(frozen=True)
class Columns:
    """Column names, in lower case. Where there are several, a row uses the first that it has."""

    image: tuple[str, ...]
    captions: tuple[str, ...]
    split: str
    all_captions: bool  # Use every column of `captions`, not only the first.


def column_key(name: str) -> str:
    return name.strip().lower()


def is_image_name(value: object) -> bool:
    return isinstance(value, str) and has_image_extension(re.sub(r"#\d+$", "", value.strip()))


def match_header(names: Iterable[str], config: DataConfig) -> MatchLevel:
    """How clearly these column names are those of a caption table."""
    known = set(map(column_key, names))
    if named := [*filter(None, [config.image_column]), *(config.caption_column or ())]:
        has_all = len(known) > 1 and known >= {*map(column_key, named)}
        return MatchLevel.EXACT if has_all else MatchLevel.GUESSED
    texts = known & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}
    if texts and known & {*IMAGE_COLUMNS}:
        return MatchLevel.EXACT
    has_image = known & {*IMAGE_COLUMNS} or _matching(known, _LIKELY_IMAGES)
    has_text = texts or _matching(known, (*_LIKELY_CAPTIONS, _NUMBERED))
    return MatchLevel.LIKELY if has_image and has_text else MatchLevel.GUESSED


def choose_columns(
    table: CaptionTable, rows: list[Row], config: DataConfig, names: Iterable[str] = ()
) -> Columns:
    """Choose from a sample of `rows`, and record in `table` the match level and any warnings."""
    cells: _Cells = {column_key(name): [] for name in names}
    for row in rows:
        for name, value in row.items():
            cells.setdefault(column_key(name), []).extend([] if value is None else [value])
    flags: dict[str, Sequence[str | None]] = {
        "--image-column": [config.image_column],
        "--caption-column": config.caption_column or [],
        "--split-column": [config.split_column],
    }
    for flag, named in flags.items():
        if absent := [name for name in named if name and column_key(name) not in cells]:
            raise _column_error(table, f"has no column '{absent[0]}'", flag, cells)
    image = _image_columns(table, cells, config)
    others = {name: values for name, values in cells.items() if name not in image}
    captions, every = _caption_columns(table, others, len(rows), config)
    columns = Columns(image, captions, column_key(config.split_column or "split"), every)
    table.match = max(table.match, match_header(cells, config))
    table.warnings += _guess_warnings(table, columns, others, config)
    table.warnings += _duplicate_warnings(table, columns, rows)
    return columns


def _image_columns(table: CaptionTable, cells: _Cells, config: DataConfig) -> tuple[str, ...]:
    if config.image_column:
        return (column_key(config.image_column),)
    if cells.keys() & {*IMAGE_COLUMNS}:
        return IMAGE_COLUMNS
    files = [name for name, values in cells.items() if _mostly(values, is_image_name)]
    local = [name for name in files if "://" not in str(cells[name][0])]
    found = _matching(local, _LIKELY_IMAGES) or local or _matching(cells, _LIKELY_IMAGES[:-1])
    found = found or files or _matching(cells, _LIKELY_IMAGES)
    if len(found) != 1:
        cause = f"'{found[0]}' and '{found[1]}' could both name" if found else "no column names"
        raise _column_error(table, f"{cause} the images", "--image-column", cells)
    return (found[0],)


def _caption_columns(
    table: CaptionTable, cells: _Cells, rows: int, config: DataConfig
) -> tuple[tuple[str, ...], bool]:
    if config.caption_column:
        return tuple(map(column_key, config.caption_column)), True
    if cells.keys() & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}:
        return CAPTION_COLUMNS, False
    if numbered := _matching(cells, [_NUMBERED]):
        return tuple(numbered), True
    prose = [name for name, v in cells.items() if 2 * len(v) > rows and _mostly(v, _is_prose)]
    found = _matching(cells, _LIKELY_CAPTIONS) or prose
    if len(found) != 1:
        cause = f"'{found[0]}' and '{found[1]}' could both hold" if found else "no column holds"
        raise _column_error(table, f"{cause} the captions", "--caption-column", cells)
    return (found[0],), True


def _guess_warnings(
    table: CaptionTable, columns: Columns, cells: _Cells, config: DataConfig
) -> list[str]:
    warnings = []
    vague = not config.image_column and _matching(columns.image, _LIKELY_IMAGES[-1:])
    if vague or match_header([*cells, *columns.image], config) is MatchLevel.GUESSED:
        texts = (name for name in (*columns.captions, *PARAGRAPH_COLUMNS) if name in cells)
        text, image = next(texts, columns.captions[0]), columns.image[0]
        warnings.append(
            f"took column '{text}' for the captions and '{image}' for the images. "
            "--caption-column and --image-column name others."
        )
    if not columns.all_captions and (more := _matching(cells, [_NUMBERED])):
        warnings.append(f"column '{more[0]}' is not used. Name each one with --caption-column.")
    splits = [name for name, values in cells.items() if _mostly(values, parse_split)]
    if splits and columns.split not in cells:
        warnings.append(f"column '{splits[0]}' looks like splits. Name it with --split-column.")
    return [f"{table.file.name}: {warning}" for warning in warnings]


def _duplicate_warnings(table: CaptionTable, columns: Columns, rows: list[Row]) -> list[str]:
    """Warn of columns that differ only in case, such as Caption and caption: the last is used."""
    used = {*columns.image, *columns.captions, *PARAGRAPH_COLUMNS, columns.split}
    for row in rows:
        last = {column_key(name): name for name in row}
        for name in row:
            if column_key(name) in used and (other := last[column_key(name)]) != name:
                return [
                    f"{table.file.name}: column '{name}' is not used, as '{other}' has the same "
                    "name. Rename them: caption_1 and caption_2 would both serve as captions."
                ]
    return []


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    bare = {name: re.sub(r"[\W_]", "", name) for name in names}
    matches = ([name for name in bare if re.fullmatch(p, bare[name])] for p in patterns)
    return next(filter(None, matches), [])


def _mostly(values: list[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(map(bool, map(test, values))) > len(values)


def _is_prose(value: Any) -> bool:
    text = value[0] if isinstance(value, list) and value else value
    if not isinstance(text, str) or is_image_name(text):
        return False
    # Two words, or a script that has no spaces.
    return bool(re.search(r"[^\W\d]\W* \W*[^\W\d]|[\u0e00-\u9fff]{3}", text[:200]))


def _column_error(table: CaptionTable, cause: str, flag: str, names: Iterable[str]) -> NotCaptions:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:20])
    return NotCaptions(f"{table.file}: {cause}. Choose with {flag} from {listed}.")


def row_to_entry(row: Row, columns: Columns) -> Entry:
    """Turn a row into an entry. Columns that raycap does not know become its `fields`."""
    keys = {column_key(key): key for key in row}

    def take(*names: str) -> Any:
        found = (keys[name] for name in names if row.get(keys.get(name, "\0")) is not None)
        return next(map(row.pop, found), None)

    image = take(*columns.image)
    if image is None:
        raise BadSample(_missing_cause(columns.image))
    name = _file_name(image)
    groups = [(one,) for one in columns.captions] if columns.all_captions else [columns.captions]
    cells = [cell for names in groups if (cell := take(*names)) is not None]
    paragraph = take(*PARAGRAPH_COLUMNS)
    if not cells and paragraph is None:
        others = () if columns.all_captions else PARAGRAPH_COLUMNS
        raise BadSample(_missing_cause(columns.captions + others))
    captions = [text for cell in cells for text in _texts(cell)]
    paragraphs = [] if paragraph is None else caption_list(paragraph)
    name, split = _resolve_sketchy_scene(name, split_field(take(columns.split)))
    image_id, tags = take("image_id"), tag_list(take("tags"))
    if not isinstance(image_id, int | str):
        image_id = image if isinstance(image, int) else name
    return Entry(image_id, name, captions, split, row, paragraphs, tags)


def _missing_cause(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"its '{names[0]}' is missing or empty"
    return f"has none of the fields {', '.join(names)}"


def _file_name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    if type(name) not in (str, int):
        raise BadSample("its image is not a file name")
    # As in a Flickr token file that was given headings.
    stem, _, number = str(name).rpartition("#")
    return stem if number.strip().isdecimal() and is_image_name(stem) else str(name)


def _texts(cell: Any) -> list[str]:
    """Karpathy's sentences, and tables made from them, wrap each text in an object."""

    def unwrap(one: Any) -> Any:
        fields = (one.get(name) for name in ("raw", "caption", "text") if isinstance(one, dict))
        return next(filter(None, fields), one)

    return caption_list(list(map(unwrap, cell)) if isinstance(cell, list) else unwrap(cell))


def _resolve_sketchy_scene(name: str, split: str | None) -> tuple[str, str | None]:
    """For SketchyScene's names, infer the split from the folder, or the folder from the split."""
    found = _SKETCHY_SCENE.fullmatch(name.strip().replace("\\", "/"))
    if found and found[1]:
        return name, split or parse_split(found[1])
    return (f"{split}/DRAWING_GT/{found[0]}" if found and split else name), split
