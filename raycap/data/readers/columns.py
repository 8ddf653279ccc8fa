"""Choose a table's image and caption columns: by flag, by name, or else by a sample of cells.

A column is one of the table's top level, or a path into the records that those hold. Candidates
come in groups, likeliest first. The first group that is not empty decides, and if it has two
columns that differ, the user is asked.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raycap.data import nested
from raycap.data.image_names import is_mask_name, is_same_path
from raycap.data.readers.rows import Rows, TableOptions
from raycap.data.readers.table import MatchLevel, NotCaptions, UnclearColumns
from raycap.data.readers.values import (
    Samples,
    are_chats,
    column_key,
    counts_rows,
    first_item,
    has_answer,
    is_constant,
    is_id,
    is_keywords,
    is_name,
    is_number,
    is_prompt,
    is_prose,
    is_sentence,
    is_text,
    may_be_text,
    mostly,
    names_image,
    sample_cells,
)
from raycap.data.samples import parse_split

IMAGE_COLUMNS = ("file_name", "image", "filename", "image_path", "path")
CAPTION_COLUMNS = ("captions", "caption", "sentences", "sentence", "text")
PARAGRAPH_COLUMNS = ("paragraphs", "paragraph")

# Matched against column names without spaces and punctuation, likeliest first.
_IMAGE_IDS = (r"imageids?", r"(image|img|photo|picture|coco|flickr)(ids?|key)")
_IMAGES = (r"(image|img|photo|picture|pic|file)s?(file)?(name|path)?s?", _IMAGE_IDS[1])
_VAGUE_IDS = (r"(key|id|name)s?", r"(question|sample|item|data|u)ids?")  # Often a row's number.
_CAPTIONS = (
    r"(image|img|photo)?captions?(text)?|(sentences?)?raw",
    r"(image|img|photo)?desc(riptions?)?|comments?|alt(text)?|txt|prompt",
)
_NUMBERED_CAPTION = r"(caption|sentence|text|comment|description)s?\d+"
_TITLE = r"(image|img|photo)?(title|headline)"
_PROMPT = r"prompts?|prefix|questions?|query|instructions?|input|human|user|system(prompt)?"
_ANSWER = r"responses?|suffix|answers?|output|completion|assistant|gpt|chosen|target"
_METADATA = (
    r"keywords?|tags?|categor(y|ies)|labels?|releases?|licen[cs]e|copyright|credits?|author|artist"
    r"|photographer|creator|source|location|place|camera|notes?|.*(date|time|name|url)|.*token.*"
)
# In a dataset, what a model proposed or a person turned down. Only a flag chooses these.
_UNWANTED = re.compile(r"(^|[\W_])(predictions|drafts|rejected|negative|neg|foil)($|[\W_])")

# The same for a model's results.
_TEXT = r"(cap|caption|text|sentence|description|paragraph|answer|output|response)s?"
_PREDICTED = r"(pred|predict(ed|ion)?|gen|generat(ed|ion)|hyp|hypothes[ie]s|candidate)s?"
_PREDICTIONS = (
    rf"(model)?{_PREDICTED}({_TEXT})?|{_TEXT}{_PREDICTED}|(model|output){_TEXT}",
    r"(output|response|result|completion)s?",
)
_RESULTS = (*_PREDICTIONS, r"(image|img)?captions?(text)?", _TEXT)
_REFERENCE = re.compile(
    r"(^|[\W_])(refs?|gts?|gold|true)($|[\W\d_])"
    r"|reference|truth|target|label|human|prompt|question|instruction|input|error|model$",
    re.IGNORECASE,
)


class NoCaptionColumn(UnclearColumns):
    """A table names images, and may only list their sizes or credits."""


class RivalColumns(UnclearColumns):
    """Two columns could both hold the captions."""


@dataclass(frozen=True)
class Columns:
    """A row has its image in the first column of `image` that it has, and so for each caption."""

    image: tuple[str, ...]
    captions: tuple[tuple[str, ...], ...]
    match: MatchLevel
    prompts: tuple[str, ...]  # The columns that ask for what `captions` answers.
    row_numbers: str | None  # The image column, if it may only count the rows.


def match_header(names: Iterable[str], options: TableOptions) -> MatchLevel:
    """How clearly these column names are those of a caption table."""
    known = set(map(column_key, names))
    if options.named:
        roots = ({column_key(name), *nested.steps_of(name)[:1]} for name in options.named)
        has_all = len(known) > 1 and all(known & root for root in roots)
        return MatchLevel.EXACT if has_all else MatchLevel.GUESSED
    texts = known & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}
    if texts and known & {*IMAGE_COLUMNS}:
        return MatchLevel.EXACT
    usual = _RESULTS if options.is_results else (*_CAPTIONS, _NUMBERED_CAPTION)
    if not ((texts or _matching(known, usual)) and any(map(is_image_heading, known))):
        return MatchLevel.GUESSED
    return MatchLevel.EXACT if options.is_results else MatchLevel.LIKELY


def is_image_heading(name: str) -> bool:
    key = column_key(name)
    return key in IMAGE_COLUMNS or bool(_matching([key], (*_IMAGES, *_VAGUE_IDS)))


def is_reference(name: str) -> bool:
    """Whether this column of a model's results is named for what the model did not write."""
    return bool(_REFERENCE.search(name)) and not _matching([name], _PREDICTIONS[:1])


def choose_columns(rows: Rows) -> Columns:
    chooser = _Chooser(rows)
    image = chooser.image_columns()
    captions = chooser.caption_columns(image)
    chosen = [*image, *(name for group in captions for name in group)]
    if rows.options.is_strict:
        chooser.refuse_twins([*chosen, *PARAGRAPH_COLUMNS, "split"])
    level = match_header(chooser.top, rows.options)
    values = (chooser.cells.get(name, []) for name in chosen)
    is_nested = any(name in chooser.paths for name in chosen) or any(map(are_chats, values))
    if is_nested and level is not MatchLevel.EXACT:
        level = MatchLevel.INFERRED
    is_vague = not rows.options.image_column and _matching(image, _VAGUE_IDS)
    is_index = is_vague and counts_rows(chooser.cells[image[0]])
    prompts = sorted(chooser.prompts) if _last_step_is(captions[0][0], _ANSWER) else []
    row_numbers = image[0] if is_index else None
    return Columns(image, captions, max(level, rows.match), tuple(prompts), row_numbers)


class _Chooser:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.options, self.sample = rows, rows.options, rows.sample()
        self.top, self.paths = sample_cells(self.sample, rows.header)
        self.cells = self.paths | self.top
        self.prompts: set[str] = set()
        self.has_names = not all(map(str.isdecimal, self.top))
        flags = [("image", self.options.image_column), ("split", self.options.split_column)]
        for what, name in [*flags, *(("caption", one) for one in self.options.caption_columns)]:
            at_path = (nested.select(row, nested.steps_of(name or "")) for row in self.sample)
            if name and column_key(name) not in self.cells and not any(at_path):
                error = UnclearColumns if self._file_columns(self.cells) else NotCaptions
                raise error(self._message(f"has no column '{name}'", what))

    def image_columns(self) -> tuple[str, ...]:
        if self.options.image_column:
            return (self.options.image_column,)
        usual = [name for name in IMAGE_COLUMNS if any(map(is_name, self.top.get(name, ())))]
        if usual and not self.options.is_results:
            return tuple(dict.fromkeys([*usual, *IMAGE_COLUMNS]))
        found = self._distinct(next(filter(None, self._image_candidates(usual)), []))
        if len(found) != 1:
            cause = f"'{found[0]}' and '{found[1]}' could both name" if found else "no column names"
            message = self._message(f"{cause} the images", "image")
            if not self._file_columns(self.cells):
                raise NotCaptions(message)
            # Flickr8k's ratings have two columns of images, and no text.
            has_prose = any(mostly(values, is_prose) for values in self.cells.values())
            raise UnclearColumns(message) if has_prose else NoCaptionColumn(message)
        return (found[0],)

    def _image_candidates(self, usual: list[str]) -> Iterator[list[str]]:
        named = [name for name, v in self.cells.items() if any(map(is_name, v))]
        top = [name for name in self.top if name in named or not self.sample]
        first = [name for name in top[:1] if mostly(self.top[name], is_id)]
        if self.options.is_results:
            yield _matching(top, _IMAGE_IDS) or usual[:1]
            yield [] if self.has_names else first
        files = self._file_columns(self.top)
        local = [name for name in files if "://" not in str(self.top[name][0])]
        yield _matching(local, (*_IMAGES, *_VAGUE_IDS)) or local
        yield _matching(top, _IMAGES)
        yield files
        yield self._file_columns(self.paths)
        yield _matching(self.paths, _IMAGES, last_step=True) or _matching(named, _IMAGE_IDS)
        yield _matching(top, _VAGUE_IDS)
        if not self.has_names:
            yield from _id_columns(self.top)
        if self.options.is_results and len(self.top) == 2:
            yield first

    def _file_columns(self, columns: Samples) -> list[str]:
        files = [name for name, values in columns.items() if mostly(values, names_image)]
        return [name for name in files if not is_mask_name(name)] or files

    def _distinct(self, names: list[str]) -> list[str]:
        """Of columns that say the same, such as a URL and its file's name, only the first."""

        def is_repeat(name: str) -> bool:
            own, first = self.cells[name], self.cells[names[0]]
            pairs = zip(map(first_item, own), map(first_item, first), strict=False)
            if mostly(own, names_image):
                return all(is_same_path(str(one), str(other)) for one, other in pairs)
            return list(map(str, own)) == list(map(str, first))

        return names[:1] + [name for name in names[1:] if not is_repeat(name)]

    def caption_columns(self, image: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
        if self.options.caption_columns:
            return tuple((name,) for name in self.options.caption_columns)
        taken = set(map(column_key, image))
        rest = {n: v for n, v in self.cells.items() if n not in taken or are_chats(v)}
        if self.options.is_results:
            return ((self._only(self._result_candidates(rest)),),)
        self.prompts = _prompt_columns(rest)
        rest = {n: v for n, v in rest.items() if n not in self.prompts and not _UNWANTED.search(n)}
        groups = self._usual_groups(rest) or ((self._only(self._caption_candidates(rest)),),)
        values = rest.get(name := groups[0][0], [])
        may_ask = "caption" in name and not is_constant(values)  # As a post's caption does.
        if self.options.is_strict and mostly(values, is_prompt) and not may_ask:
            cause = f"'{name}' holds prompts, such as {str(first_item(values[0]))[:60]!r}"
            raise UnclearColumns(self._message(f"{cause}, and no captions", "caption"))
        return groups

    def _usual_groups(self, rest: Samples) -> tuple[tuple[str, ...], ...]:
        texts = [name for name in self.top if name in rest and may_be_text(rest[name])]
        numbered = _matching(texts, [_NUMBERED_CAPTION])
        if not {*texts} & {*CAPTION_COLUMNS, *PARAGRAPH_COLUMNS}:
            return tuple((name,) for name in numbered)
        usual = [name for name in CAPTION_COLUMNS if name in texts]
        usual.sort(key=lambda name: not rest[name])
        # Rows may differ in what they call it. But a `text` beside a `caption` is something else.
        keys = (
            {column_key(k) for k, cell in row.items() if cell is not None} for row in self.sample
        )
        if not any(len(own & {*usual}) > 1 for own in keys):
            usual += [name for name in CAPTION_COLUMNS if name not in (*usual, *self.prompts)]
        else:
            usual = usual[:1]
        more = _matching(numbered, [rf"{usual[0].removesuffix('s')}s?\d+"])
        return (tuple(usual), *((name,) for name in more if self.options.is_strict))

    def _caption_candidates(self, rest: Samples) -> Iterator[list[str]]:
        texts = [name for name, values in rest.items() if may_be_text(values)]
        prose = [name for name in rest if mostly(rest[name], is_prose)]
        yield _matching([name for name in texts if name in self.top], _CAPTIONS)
        yield [name for name in texts if mostly(rest[name], has_answer)]
        yield [name for name in texts if self.prompts and _last_step_is(name, _ANSWER)]
        yield [name for name in prose if "caption" in name and not _last_step_is(name, _METADATA)]
        usual = "|".join([*CAPTION_COLUMNS, *_CAPTIONS])
        inner = [name for name in texts if name not in self.top and _last_step_is(name, usual)]
        yield [name for name in inner if name in prose]
        filled = [name for name in prose if 2 * len(rest[name]) > len(self.sample)]
        plain = [name for name in filled if not _is_metadata(name, rest[name])]
        plain = [name for name in plain if name in self.top] or plain
        # Under a name that says nothing, only sentences are surely captions.
        if len(plain) > 1 or any(mostly(rest[name], is_sentence) for name in plain):
            yield plain
        yield inner
        yield _matching(texts, [_TITLE])
        any_will_do = not (self.has_names and self.options.is_strict)
        yield [name for name in plain or filled if any_will_do or mostly(rest[name], is_prompt)]

    def _result_candidates(self, rest: Samples) -> Iterator[list[str]]:
        texts = [name for name, v in rest.items() if may_be_text(v) and not is_reference(name)]
        predicted = (
            _matching(texts, _PREDICTIONS[:1])
            or _matching(texts, _PREDICTIONS[:1], last_step=True)
            or _matching(texts, _PREDICTIONS)
        )
        # Every other tool reads COCO's format by its `caption`. And a `result` may just say "ok".
        is_coco = self.rows.format.startswith("JSON") and "image_id" in self.top
        is_doubtful = is_coco or not any(any(map(is_prose, rest[name])) for name in predicted)
        yield ["caption", *predicted] if is_doubtful and "caption" in texts else predicted
        yield _matching(texts, _RESULTS) or _matching(texts, _RESULTS, last_step=True)
        yield [name for name in texts if any(map(is_prose, rest[name]))]
        yield [name for name in texts if not mostly(rest[name], is_number)]

    def _only(self, candidates: Iterator[list[str]]) -> str:
        found = self._distinct(next(filter(None, candidates), []))
        if len(found) > 1:
            cause = f"'{found[0]}' and '{found[1]}' could both hold the captions"
            raise RivalColumns(self._message(cause, "caption"))
        if not found:
            raise NoCaptionColumn(self._message("no column clearly holds captions", "caption"))
        return found[0]

    def refuse_twins(self, used: list[str]) -> None:
        """Of columns such as Caption and caption, a flag must name one in its own case."""
        stated = {*self.options.named, self.options.split_column}
        keys = set(map(column_key, used))
        for row in [dict(zip(self.rows.header, self.rows.header, strict=True)), *self.sample]:
            first: dict[str, str] = {}
            for name in row:
                twin = first.setdefault(key := column_key(name), name)
                differ = twin != name and row[twin] != row[name]
                if differ and key in keys and not stated & {twin, name}:
                    is_image = key in map(column_key, used[:1]) or key in IMAGE_COLUMNS
                    what = "image" if is_image else "split" if key == "split" else "caption"
                    cause = f"'{twin}' and '{name}' differ only in case"
                    raise RivalColumns(self._message(cause, what, [twin, name]))

    def _message(self, cause: str, what: str, names: list[str] | None = None) -> str:
        texts = [path for path, values in self.paths.items() if mostly(values, is_text)]
        texts.sort(key=lambda path: not mostly(self.paths[path], is_prose))
        listed = ", ".join(repr(name[:60]) for name in names or [*self.top][:20] + texts[:10])
        flag = self.options.flag(f"{what}-column")
        return f"{self.rows.file}: {cause}. Choose with {flag} from {listed}."


def _id_columns(columns: Samples) -> Iterator[list[str]]:
    """Codes such as p1 first, then numbers unless they count the rows, then words."""
    ids = [n for n, v in columns.items() if mostly(v, is_id) and not mostly(v, parse_split)]
    numbers = [name for name in ids if mostly(columns[name], is_number)]
    others = [name for name in ids if name not in numbers]
    yield [name for name in others if mostly(columns[name], lambda v: re.search(r"\d", str(v)))]
    words = [name for name in others if not is_constant(columns[name])]
    yield [] if words and all(counts_rows(columns[name]) for name in numbers) else numbers
    yield words or ids


def _prompt_columns(columns: Samples) -> set[str]:
    """The columns that ask what another column answers."""
    answers = [n for n, v in columns.items() if _last_step_is(n, _ANSWER) and mostly(v, is_text)]
    has_answers = any(mostly(columns[name], is_prose) for name in answers) or any(
        mostly(values, has_answer) for values in columns.values()
    )
    prose = {name for name, values in columns.items() if mostly(values, is_prose)}
    varied = {name for name in prose if not _is_metadata(name, columns[name])}
    prompts = set()
    for name, values in columns.items():
        is_named = _last_step_is(name, _PROMPT)
        asks = mostly(values, is_prompt) and "caption" not in name
        repeats = (is_named or (name == "text" and has_answers)) and is_constant(values)
        has_rival = has_answers or varied - {name} or (asks and set(answers) - {name})
        if (is_named and has_answers) or ((asks or repeats) and has_rival):
            prompts.add(name)
    return prompts


def _is_metadata(name: str, values: list[object]) -> bool:
    return _last_step_is(name, _METADATA) or is_constant(values) or mostly(values, is_keywords)


def _last_step_is(path: str, pattern: str) -> bool:
    return bool(_matching([path], [pattern], last_step=True))


def _matching(names: Iterable[str], patterns: Iterable[str], last_step: bool = False) -> list[str]:
    """The names that match the first of the patterns that any name matches."""
    bare = {n: re.sub(r"[\W_]", "", n.rpartition(".")[2] if last_step else n) for n in names}
    matches = ([name for name in bare if re.fullmatch(p, bare[name])] for p in patterns)
    return next(filter(None, matches), [])
