"""Which columns of a table hold the image and its captions: by flag, by name or by content."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raycap.config import DataConfig
from raycap.data.images import has_image_extension
from raycap.data.samples import split_named
from raycap.data.sources.formats.table import CaptionTable, Fit, NotCaptions

IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
CAPTION_COLUMNS = ("captions", "caption", "sentences", "sentence", "text")
PARAGRAPH_COLUMNS = ("paragraphs", "paragraph")
SAMPLE_ROWS = 200
# These match a name without its spaces and signs. The earlier of them is the likelier.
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
Row = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """Names in lower case. Of several, a row's first serves."""

    image: tuple[str, ...]
    captions: tuple[str, ...]
    split: str
    all_captions: bool  # Each of `captions` serves.


def plain_name(name: str) -> str:
    return name.strip().lower()


def is_image_name(value: object) -> bool:
    return isinstance(value, str) and has_image_extension(re.sub(r"#\d+$", "", value.strip()))


def fit_of(names: Iterable[str], config: DataConfig) -> Fit:
    """How plainly these are the headings of a caption table."""
    known = set(map(plain_name, names))
    if named := [*filter(None, [config.image_column]), *(config.caption_column or ())]:
        return Fit.USUAL if len(known) > 1 and known >= {*map(plain_name, named)} else Fit.GUESSED
    texts = known & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}
    if texts and known & {*IMAGE_COLUMNS}:
        return Fit.USUAL
    has_image = known & {*IMAGE_COLUMNS} or _like(known, _LIKELY_IMAGES)
    has_text = texts or _like(known, (*_LIKELY_CAPTIONS, _NUMBERED))
    return Fit.LIKELY if has_image and has_text else Fit.GUESSED


def choose_columns(
    table: CaptionTable, rows: list[Row], config: DataConfig, names: Iterable[str] = ()
) -> Columns:
    """From the first `rows`. Notes in `table` how sure the choice is, and what it passes over."""
    cells: dict[str, list[Any]] = {plain_name(name): [] for name in names}
    for row in rows:
        for name, value in row.items():
            cells.setdefault(plain_name(name), []).extend([] if value is None else [value])
    flags: dict[str, Sequence[str | None]] = {
        "--image-column": [config.image_column],
        "--caption-column": config.caption_column or [],
        "--split-column": [config.split_column],
    }
    for flag, named in flags.items():
        if absent := [name for name in named if name and plain_name(name) not in cells]:
            raise _unclear(table, f"has no column '{absent[0]}'", flag, cells)
    image = _image_columns(table, cells, config)
    others = {name: values for name, values in cells.items() if name not in image}
    captions, every = _caption_columns(table, others, len(rows), config)
    columns = Columns(image, captions, plain_name(config.split_column or "split"), every)
    table.fit = max(table.fit, fit_of(cells, config))
    table.warnings += _doubts(table, columns, others, config) + _twins(table, columns, rows)
    return columns


def _image_columns(
    table: CaptionTable, cells: dict[str, list[Any]], config: DataConfig
) -> tuple[str, ...]:
    if config.image_column:
        return (plain_name(config.image_column),)
    if cells.keys() & {*IMAGE_COLUMNS}:
        return IMAGE_COLUMNS
    files = [name for name, values in cells.items() if _mostly(values, is_image_name)]
    local = [name for name in files if "://" not in str(cells[name][0])]
    found = _like(local, _LIKELY_IMAGES) or local or _like(cells, _LIKELY_IMAGES[:-1])
    found = found or files or _like(cells, _LIKELY_IMAGES)
    if len(found) != 1:
        cause = f"'{found[0]}' and '{found[1]}' could both name" if found else "no column names"
        raise _unclear(table, f"{cause} the images", "--image-column", cells)
    return (found[0],)


def _caption_columns(
    table: CaptionTable, cells: dict[str, list[Any]], rows: int, config: DataConfig
) -> tuple[tuple[str, ...], bool]:
    if config.caption_column:
        return tuple(map(plain_name, config.caption_column)), True
    if cells.keys() & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}:
        return CAPTION_COLUMNS, False
    if numbered := _like(cells, [_NUMBERED]):
        return tuple(numbered), True
    prose = [n for n, values in cells.items() if 2 * len(values) > rows and _mostly(values, _prose)]
    found = _like(cells, _LIKELY_CAPTIONS) or prose
    if len(found) != 1:
        cause = f"'{found[0]}' and '{found[1]}' could both hold" if found else "no column holds"
        raise _unclear(table, f"{cause} the captions", "--caption-column", cells)
    return (found[0],), True


def _doubts(
    table: CaptionTable, columns: Columns, cells: dict[str, list[Any]], config: DataConfig
) -> list[str]:
    doubts = []
    vague = not config.image_column and _like(columns.image, _LIKELY_IMAGES[-1:])
    if vague or fit_of([*cells, *columns.image], config) is Fit.GUESSED:
        texts = (name for name in (*columns.captions, *PARAGRAPH_COLUMNS) if name in cells)
        text, image = next(texts, columns.captions[0]), columns.image[0]
        doubts.append(
            f"took column '{text}' for the captions and '{image}' for the images. "
            "--caption-column and --image-column name others."
        )
    if not columns.all_captions and (more := _like(cells, [_NUMBERED])):
        doubts.append(f"column '{more[0]}' is not used. Name each one with --caption-column.")
    splits = [name for name, values in cells.items() if _mostly(values, split_named)]
    if splits and columns.split not in cells:
        doubts.append(f"column '{splits[0]}' looks like splits. Name it with --split-column.")
    return [f"{table.file.name}: {doubt}" for doubt in doubts]


def _twins(table: CaptionTable, columns: Columns, rows: list[Row]) -> list[str]:
    """Of Caption and caption only the last serves, as it did in stored runs."""
    used = {*columns.image, *columns.captions, *PARAGRAPH_COLUMNS, columns.split}
    for row in rows:
        last = {plain_name(name): name for name in row}
        for name in row:
            if plain_name(name) in used and (twin := last[plain_name(name)]) != name:
                return [
                    f"{table.file.name}: column '{name}' is not used, as '{twin}' has the same "
                    "name. Rename them: caption_1 and caption_2 would both serve as captions."
                ]
    return []


def _like(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    bare = {name: re.sub(r"[\W_]", "", name) for name in names}
    matches = ([name for name in bare if re.fullmatch(p, bare[name])] for p in patterns)
    return next(filter(None, matches), [])


def _mostly(values: list[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(map(bool, map(test, values))) > len(values)


def _prose(value: Any) -> bool:
    text = value[0] if isinstance(value, list) and value else value
    if not isinstance(text, str) or is_image_name(text):
        return False
    # Two words, or a script that has no spaces.
    return bool(re.search(r"[^\W\d]\W* \W*[^\W\d]|[\u0e00-\u9fff]{3}", text[:200]))


def _unclear(table: CaptionTable, cause: str, flag: str, names: Iterable[str]) -> NotCaptions:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:20])
    return NotCaptions(f"{table.file}: {cause}. Choose with {flag} from {listed}.")
