"""Choose a table's image and caption columns: by flag, by name, or else by a sample of cells.

A column is one of the table's top level, or a path into the records that those hold.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raycap.config import DataConfig
from raycap.data import chats, nested
from raycap.data.image_names import is_image_name, is_mask_name, is_same_path
from raycap.data.readers.table import CaptionTable, MatchLevel, NotCaptions, UnclearColumns
from raycap.data.samples import parse_split

IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
CAPTION_COLUMNS = ("captions", "caption", "sentences", "sentence", "text")
PARAGRAPH_COLUMNS = ("paragraphs", "paragraph")
SAMPLE_ROWS = 200

# Matched against column names without spaces and punctuation, likeliest first.
_LIKELY_IMAGES = (
    r"(image|img|photo|picture|pic|file)s?(file)?(name|path)?",
    r"(image|img|photo|picture|coco|flickr)(id|key)",
    r"key|id|name",  # Often a row's number, or a title.
)
_LIKELY_CAPTIONS = (
    r"(image|img|photo)?captions?(text)?|(sentences?)?raw",
    r"(image|img|photo)?desc(riptions?)?|comments?|alt(text)?|txt|prompt",
)
_NUMBERED_CAPTION = r"(caption|sentence|text|comment|description)s?\d+"
_TITLE = r"(image|img|photo)?(title|headline)"
_PROMPT = r"prompts?|prefix|questions?|query|instructions?|input|human|user|system(prompt)?"
_ANSWER = r"responses?|suffix|answers?|output|completion|assistant|gpt|chosen|target"
# Prose that is no caption, unless there is nothing else.
_METADATA = (
    r"keywords?|tags?|categor(y|ies)|labels?|releases?|licen[cs]e|copyright|credits?|author|artist"
    r"|photographer|creator|source|location|place|camera|notes?|.*(date|time|name|url)|.*token.*"
)
# What a model proposed, or a person turned down. Only a flag chooses these.
_UNWANTED = re.compile(r"(^|[\W_])(predictions|drafts|rejected|negative|neg|foil)($|[\W_])")

Row = dict[str, Any]
_Cells = dict[str, list[Any]]  # The values of each column, in the rows that have one.
_MAX_PATHS = 1000
_WRAPPERS = ("raw", "caption", "text")
# Two words, or a script that has no spaces.
_PROSE = re.compile(r"[^\W\d]\W* \W*[^\W\d]|[\u0e00-\u9fff]{3}")


@dataclass(frozen=True)
class Columns:
    """Column names, in lower case. Where there are several, a row uses the first that it has."""

    image: tuple[str, ...]
    captions: tuple[str, ...]
    split: str
    all_captions: bool  # Use every column of `captions`, not only the first.


def match_header(names: Iterable[str], config: DataConfig) -> MatchLevel:
    """How clearly these column names are those of a caption table."""
    known = set(map(column_key, names))
    if named := [*filter(None, [config.image_column]), *(config.caption_column or ())]:
        roots = ({column_key(name), *nested.steps_of(name)[:1]} for name in named)
        has_all = len(known) > 1 and all(known & root for root in roots)
        return MatchLevel.EXACT if has_all else MatchLevel.GUESSED
    texts = known & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}
    if texts and known & {*IMAGE_COLUMNS}:
        return MatchLevel.EXACT
    has_text = texts or _matching(known, (*_LIKELY_CAPTIONS, _NUMBERED_CAPTION))
    has_image = any(map(is_image_heading, known))
    return MatchLevel.LIKELY if has_text and has_image else MatchLevel.GUESSED


def is_image_heading(name: str) -> bool:
    key = column_key(name)
    return key in IMAGE_COLUMNS or bool(_matching([key], _LIKELY_IMAGES))


def choose_columns(
    table: CaptionTable, rows: list[Row], config: DataConfig, names: Iterable[str] = ()
) -> Columns:
    """Choose from a sample of `rows`, and record in `table` the match level and any warnings."""
    chooser = _Chooser(table, rows, config, names)
    image = chooser.image_columns()
    captions, use_all = chooser.caption_columns(image)
    columns = Columns(image, captions, column_key(config.split_column or "split"), use_all)
    level = match_header(chooser.top, config)
    is_flat = all(name not in chooser.paths for name in image + captions) and not chooser.chats
    if not is_flat and level is not MatchLevel.EXACT:
        level = MatchLevel.INFERRED
    table.match = max(table.match, level)
    found = [*chooser.warnings(columns), *_duplicate_warnings(columns, rows)]
    table.warnings += [f"{table.file.name}: {warning}" for warning in found]
    return columns


class _Chooser:
    def __init__(
        self, table: CaptionTable, rows: list[Row], config: DataConfig, names: Iterable[str]
    ) -> None:
        self.file, self.rows, self.config = table.file, rows, config
        self.top, self.paths = sample_cells(rows, names)
        self.cells = self.paths | self.top
        self.chats: list[str] = []  # The chosen caption columns that hold chats.
        self.guessed = False
        flags: dict[str, Sequence[str | None]] = {
            "--image-column": [config.image_column],
            "--caption-column": config.caption_column or [],
            "--split-column": [config.split_column],
        }
        for flag, named in flags.items():
            for name in filter(None, named):
                at_path = (nested.select(row, nested.steps_of(name)) for row in rows)
                if column_key(name) not in self.cells and not any(at_path):
                    raise self._error(f"has no column '{name}'", flag)

    def image_columns(self) -> tuple[str, ...]:
        if self.config.image_column:
            return (column_key(self.config.image_column),)
        usual = [self.top[name] for name in IMAGE_COLUMNS if name in self.top]
        if any(not values or any(map(_is_name, values)) for values in usual):
            return IMAGE_COLUMNS
        found = next(filter(None, self._image_candidates()), [])
        if len(found) != 1:
            cause = f"'{found[0]}' and '{found[1]}' could both name" if found else "no column names"
            raise self._error(f"{cause} the images", "--image-column")
        self.guessed |= found[0] in self.paths or bool(_matching(found, _LIKELY_IMAGES[-1:]))
        return (found[0],)

    def _image_candidates(self) -> Iterator[list[str]]:
        """Groups of columns, likeliest first. The first group that is not empty decides."""
        named = [name for name, v in self.top.items() if not v or any(map(_is_name, v))]
        files, inner = self._file_columns(self.top), self._file_columns(self.paths)
        local = [name for name in files if "://" not in str(self.top[name][0])]
        yield _matching(local, _LIKELY_IMAGES) or self._distinct(local)
        yield _matching(named, _LIKELY_IMAGES[:-1])
        yield self._distinct(files)
        yield self._distinct(inner)
        yield [path for path in self.paths if _matching(path.split(".")[-1:], _LIKELY_IMAGES[:-1])]
        yield _matching(named, _LIKELY_IMAGES)
        if all(map(str.isdecimal, self.top)):  # There is no header.
            yield from _id_columns(self.top)

    def _file_columns(self, columns: _Cells) -> list[str]:
        files = [name for name, values in columns.items() if mostly(values, names_image)]
        return [name for name in files if not is_mask_name(name)] or files

    def _distinct(self, names: list[str]) -> list[str]:
        """Of columns that spell the same images in several ways, only the first."""
        first = {name: str(first_item(self.cells[name][0])) for name in names}
        others = [n for n in names[1:] if not is_same_path(first[n], first[names[0]])]
        return names[:1] + others

    def caption_columns(self, image: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
        """The caption columns, and whether a row uses all of them or the first that it has."""
        if self.config.caption_column:
            return tuple(map(column_key, self.config.caption_column)), True
        rest = {n: v for n, v in self.cells.items() if n not in image or mostly(v, chats.is_chat)}
        prompts = _prompt_columns(rest)
        rest = {n: v for n, v in rest.items() if n not in prompts and not _UNWANTED.search(n)}
        top = {name: rest[name] for name in self.top if name in rest}
        usual = [name for name in (*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS) if name in top]
        if any(not top[name] or any(map(_is_text, top[name])) for name in usual):
            return tuple(name for name in CAPTION_COLUMNS if name not in prompts), False
        if numbered := _matching(top, [_NUMBERED_CAPTION]):
            return tuple(numbered), True
        found = next(filter(None, self._caption_candidates(top, rest, bool(prompts))), [])
        if len(found) != 1:
            cause = f"'{found[0]}' and '{found[1]}' could both hold" if found else "no column holds"
            raise self._error(f"{cause} the captions", "--caption-column", has_images=True)
        if mostly(values := rest[found[0]], _is_prompt):
            cause = f"'{found[0]}' holds prompts, such as {str(first_item(values[0]))[:60]!r}"
            raise self._error(f"{cause}, and no captions", "--caption-column", has_images=True)
        self.chats = [name for name in found if mostly(values, chats.is_chat)]
        self.guessed |= found[0] in self.paths or bool(prompts)
        return (found[0],), True

    def _caption_candidates(self, top: _Cells, rest: _Cells, paired: bool) -> Iterator[list[str]]:
        texts = [name for name, v in rest.items() if not v or any(map(_is_text, v))]
        prose = [name for name in rest if mostly(rest[name], is_prose)]
        yield _matching([name for name in texts if name in top], _LIKELY_CAPTIONS)
        yield [name for name in texts if mostly(rest[name], _has_answer)]
        yield [name for name in texts if paired and _last_step_is(name, _ANSWER)]
        yield [name for name in prose if "caption" in name and not _last_step_is(name, _METADATA)]
        usual = "|".join([*CAPTION_COLUMNS, *_LIKELY_CAPTIONS])
        inner = [name for name in texts if name not in top and _last_step_is(name, usual)]
        yield [name for name in inner if name in prose]
        filled = [name for name in prose if 2 * len(rest[name]) > len(self.rows)]
        plain = [name for name in filled if not _is_metadata(name, rest[name])]
        yield [name for name in plain if name in top] or plain or inner
        yield _matching(texts, [_TITLE])
        yield [name for name in filled if name in top]

    def warnings(self, columns: Columns) -> Iterator[str]:
        text = next((n for n in (*columns.captions, *PARAGRAPH_COLUMNS) if n in self.cells), None)
        image = next((name for name in columns.image if name in self.cells), columns.image[0])
        if self.guessed or match_header(self.top, self.config) is MatchLevel.GUESSED:
            source = "the assistant's answers in" if self.chats else "column"
            yield (
                f"took {source} '{text or columns.captions[0]}' for the captions and '{image}' for "
                "the images. --caption-column and --image-column name others."
            )
        values = self.cells[text] if text else []
        if mostly(values, _is_prompt):
            yield f"'{text}' reads like prompts, such as {str(first_item(values[0]))[:60]!r}."
        questions = [chats.other_question(value) for value in values if chats.is_chat(value)]
        if len(asked := set(filter(None, questions))) > 1:
            yield f"its answers may be no captions, as it asks questions like {min(asked)[:60]!r}."
        if not columns.all_captions and (more := _matching(self.top, [_NUMBERED_CAPTION])):
            yield f"column '{more[0]}' is not used. Name each one with --caption-column."
        splits = [name for name, values in self.cells.items() if mostly(values, parse_split)]
        if splits and columns.split not in self.cells and not self.config.split_column:
            yield f"column '{splits[0]}' looks like splits. Name it with --split-column."

    def _error(self, cause: str, flag: str, has_images: bool = False) -> NotCaptions:
        texts = [path for path, v in self.paths.items() if mostly(v, _is_text)]
        texts.sort(key=lambda path: not mostly(self.paths[path], is_prose))
        listed = ", ".join(repr(name[:60]) for name in [*list(self.top)[:20], *texts[:10]])
        error = UnclearColumns if has_images or self._file_columns(self.cells) else NotCaptions
        return error(f"{self.file}: {cause}. Choose with {flag} from {listed}.")


def _duplicate_warnings(columns: Columns, rows: list[Row]) -> list[str]:
    """Warn of columns that differ only in case, such as Caption and caption: the last is used."""
    used = {*columns.image, *columns.captions, *PARAGRAPH_COLUMNS, columns.split}
    for row in rows:
        last = {column_key(name): name for name in row}
        for name in row:
            if column_key(name) in used and (other := last[column_key(name)]) != name:
                return [
                    f"column '{name}' is not used, as '{other}' has the same name. Rename them: "
                    "caption_1 and caption_2 would both serve as captions."
                ]
    return []


def _id_columns(columns: _Cells) -> Iterator[list[str]]:
    """Codes such as p1 first, then numbers unless they count the rows, then words."""

    def like(pattern: str) -> list[str]:
        return [
            n for n in ids if mostly(columns[n], lambda v: re.fullmatch(pattern, str(v).strip()))
        ]

    def counts_rows(values: list[object]) -> bool:
        numbers = [str(value).strip() for value in values]
        return any(numbers == [str(start + n) for n in range(len(values))] for start in (0, 1))

    ids = [n for n, v in columns.items() if mostly(v, is_id) and not mostly(v, parse_split)]
    numbers = like(r"[\d.]+")
    yield [name for name in like(r"\D*+\d.*") if name not in numbers]
    words = [name for name in ids if name not in numbers and not _is_constant(columns[name])]
    yield [] if words and all(counts_rows(columns[name]) for name in numbers) else numbers
    yield words or ids


def _prompt_columns(columns: _Cells) -> set[str]:
    """The columns that ask what another column answers."""
    answers = [n for n, v in columns.items() if _last_step_is(n, _ANSWER) and mostly(v, _is_text)]
    has_answers = any(mostly(columns[name], is_prose) for name in answers) or any(
        mostly(values, _has_answer) for values in columns.values()
    )
    prose = {name for name, values in columns.items() if mostly(values, is_prose)}
    varied = {name for name in prose if not _is_metadata(name, columns[name])}
    prompts = set()
    for name, values in columns.items():
        is_named = _last_step_is(name, _PROMPT)
        asks = mostly(values, _is_prompt) and "caption" not in name
        repeats = (is_named or (name == "text" and has_answers)) and _is_constant(values)
        has_rival = has_answers or varied - {name} or (asks and set(answers) - {name})
        if (is_named and has_answers) or ((asks or repeats) and has_rival):
            prompts.add(name)
    return prompts


def _is_metadata(name: str, values: list[object]) -> bool:
    by_content = _is_constant(values) or mostly(values, _is_keywords)
    return _last_step_is(name, _METADATA) or by_content


def _last_step_is(path: str, pattern: str) -> bool:
    return bool(_matching(path.split(".")[-1:], [pattern]))


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match the first of the patterns that any name matches."""
    bare = {name: re.sub(r"[\W_]", "", name) for name in names}
    matches = ([name for name in bare if re.fullmatch(p, bare[name])] for p in patterns)
    return next(filter(None, matches), [])


def column_key(name: str) -> str:
    return name.strip().lower()


def sample_cells(rows: list[Row], names: Iterable[str] = ()) -> tuple[_Cells, _Cells]:
    """The table's top-level columns, and the paths into the records that they hold."""
    top: _Cells = {column_key(name): [] for name in names}
    inner: _Cells = {}
    for row in rows:
        found: _Cells = {}
        for name, cell in row.items():
            value = nested.parsed(cell)
            column = top.setdefault(column_key(name), [])
            if value is not None:
                column.append(value)
            below = nested.leaves(value, column_key(name)) if nested.is_nested(value) else ()
            for path, leaf in below:
                found.setdefault(path, []).append(leaf)
        for path, values in found.items():
            if path in inner or len(inner) < _MAX_PATHS:
                inner.setdefault(path, []).append(values[0])
    return top, inner


def mostly(values: list[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(map(bool, map(test, values))) > len(values)


def unwrap(value: Any) -> Any:
    """Karpathy's sentences, and tables made from them, wrap each text in an object."""
    fields = (value.get(name) for name in _WRAPPERS) if isinstance(value, dict) else ()
    return next(filter(None, fields), value)


def first_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _is_text(value: Any) -> bool:
    return isinstance(unwrap(first_item(value)), str) or _has_answer(value)


def _is_name(value: Any) -> bool:
    """Whether a cell could name an image, if only by an id."""
    name = first_item(value)
    return type(name.get("path") if isinstance(name, dict) else name) in (str, int, float)


def names_image(value: Any) -> bool:
    return (
        bool(chats.images_in(value)) if chats.is_chat(value) else is_image_name(first_item(value))
    )


def _has_answer(value: Any) -> bool:
    return chats.is_chat(value) and bool(chats.answers(value)[0])


def is_prose(value: Any) -> bool:
    text = first_item(value)
    return isinstance(text, str) and not is_image_name(text) and bool(_PROSE.search(text[:200]))


def is_id(value: Any) -> bool:
    return isinstance(value, str | int) and bool(
        re.fullmatch(r"[\w.#/\\%@+=~-]+", str(value).strip())
    )


def _is_prompt(value: Any) -> bool:
    return isinstance(text := first_item(value), str) and chats.is_prompt(text)


def _is_keywords(value: Any) -> bool:
    items = re.split("[,;]", value) if isinstance(value, str) else value
    if not isinstance(items, list) or len(items) < 3:
        return False
    return sum(len(str(item).split()) for item in items) <= 2 * len(items)


def _is_constant(values: list[Any]) -> bool:
    """Whether the rows repeat a few values, as they do a prompt or a licence."""
    return len(values) > 1 and len(set(map(str, values))) <= max(len(values) // 20, 1)
