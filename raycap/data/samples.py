"""What the readers yield: one image with all its captions, or the reason there is none.

Also the rules for a sample's fields that every reader shares: splits, ids, tags and levels.
"""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from raycap.config import DataConfig
from raycap.data.review import ReviewRow
from raycap.errors import RaycapError
from raycap.progress import counted, say
from raycap.storage import Location, stable_hash
from raycap.text.decompose import Decomposition
from raycap.text.tokens import normalise, split_sentences

SPLITS = ("train", "val", "test")
DRAFT = "draft"  # The split of a model's captions: they are trained on, and never held out.
DROPPED = "dropped"  # The split of an image that has features, but no caption to train on.
MAX_CAPTION_LENGTH = 20_000
MAX_NESTING = 64
NO_WORDS = "a caption has no words"  # Its sample is still used.
_NOTE = re.compile(r"(cleaned|left out) ([\d,]+) texts: (.*)")
_MAX_NAME_LENGTH = 4096
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# These are splits only in a field for one. A folder called eval may hold anything.
_OTHER_SPLIT_NAMES = {"eval": "val", "evaluation": "val"}
_SPLIT_FIELD = re.compile(r"split|subset$|partition|^set$", re.IGNORECASE)
_VAGUE_SPLIT_FIELD = re.compile(r"(?<![a-z])((data)?set$|phase|stage)|fold$", re.IGNORECASE)


@dataclass(frozen=True)
class Problem:
    """Something that was rejected, or a `cleaning_note`."""

    where: str
    cause: str


class Ambiguity(Problem):
    """A sample that a flag would make usable."""


class BadSample(Exception):
    """One sample is unusable. The reader catches this and reports it as a Problem."""

    def at(self, where: str) -> Problem:
        return Problem(where, str(self))


class Ambiguous(BadSample):
    """A sample can be read in several ways, and the message says how to choose.

    Found before the long work, it stops raycap, unless data.max_rejected is set.
    """

    def at(self, where: str) -> Problem:
        return Ambiguity(where, str(self))


@dataclass
class Entry:
    """An image's annotations: everything but its pixels."""

    image_id: int | str
    file_name: str
    captions: list[str]
    split: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    paragraphs: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # The kinds of object in the image.

    def check_limits(self) -> None:
        if len(self.file_name) > _MAX_NAME_LENGTH:
            raise BadSample(f"its image's name is over {_MAX_NAME_LENGTH:,} characters")
        for text in (*self.captions, *self.paragraphs):
            if len(text) > MAX_CAPTION_LENGTH:
                raise BadSample(f"its caption is over {MAX_CAPTION_LENGTH:,} characters")
            _check_unicode(text, "caption")
        _check_unicode(self.file_name, "image's name")
        if self.fields:
            _check_nesting(self.fields)

    @property
    def text_count(self) -> int:
        return len(self.captions) + len(self.paragraphs)

    def split_hash(self, group: str | None) -> int:
        """Images of one group share a hash, and so a split."""
        if group is None:
            return stable_hash(self.file_name)
        if self.fields.get(group) is None:
            raise BadSample(f"has no field '{group}', which data.group names")
        return stable_hash(str(self.fields[group]))


class ImageFile(Protocol):
    """A Location, or an image inside a table."""

    def read_bytes(self) -> bytes: ...

    def stamp(self) -> tuple[int | None, int | str | None]: ...


@dataclass
class Record:
    """An entry of a caption file. `image` is set once its file is found."""

    entry: Entry
    where: str
    image: ImageFile | None = None
    # Set when several caption files were merged: this record's file, and the image's name in it.
    origin: tuple[Location, str] | None = None
    rows: tuple[ReviewRow, ...] = ()  # If it is from a review table.


@dataclass
class Sample:
    """An entry of a shard, with its image's bytes."""

    key: str
    entry: Entry
    image: bytes
    extent: tuple[int, int] | None = None  # The image's offset and size in an uncompressed shard.


def cleaning_note(where: str, action: str, count: int, reason: str) -> Problem:
    """A count of the texts that were "cleaned" or "left out"."""
    return Problem(where, f"{action} {count:,} texts: {reason}")


def is_rejection(problem: Problem) -> bool:
    return not _NOTE.fullmatch(problem.cause)


def cleaning_summary(problems: Iterable[Problem]) -> list[str]:
    """The notes among `problems`, summed into a line for each kind."""
    counts = Counter[tuple[str, str]]()
    for note in filter(None, (_NOTE.fullmatch(problem.cause) for problem in problems)):
        counts[note[1], note[3]] += int(note[2].replace(",", ""))
    return [f"{action} {counted(n, 'text')}: {reason}." for (action, reason), n in counts.items()]


def warn_problems(problems: list[Problem], warnings: Iterable[str] = ()) -> None:
    for warning in (*cleaning_summary(problems), *warnings):
        say(f"Warning: {warning}")
    problems = list(filter(is_rejection, problems))
    if problems:
        items = "item" if len(problems) == 1 else "items"
        lines = [f"Warning: {len(problems):,} unusable {items} left out:"]
        lines += [f"  {problem.where}: {problem.cause}" for problem in problems[:3]]
        if len(problems) > 3:
            lines.append(f"  and {len(problems) - 3:,} more, which `raycap inspect --json` lists")
        say("\n".join(lines))


def parse_split(name: object) -> str | None:
    return _SPLIT_NAMES.get(str(name).strip().lower())


def split_from_name(name: str) -> str | None:
    """The last split that a name such as captions_val2014.json mentions."""
    return next(filter(None, map(parse_split, reversed(re.split(r"[\W\d_]+", name)))), None)


def split_from_folder(path: str) -> str | None:
    """The split of the nearest folder such as val, val2017 or val_images, but not train_station."""
    bare = re.sub(r"images?|imgs?|set|data|split|[\d_ -]", "", path.lower())
    return next(filter(None, map(parse_split, reversed(bare.split("/")))), None)


def stated_split(value: object) -> str | None:
    """The split that a field's value means, such as qual_dev, test-std, testA or eval."""
    if split := parse_split(value):
        return split
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(value)[:100])
    named = {parse_split(word) or _OTHER_SPLIT_NAMES.get(word.lower()) for word in words} - {None}
    if named == {"val", "test"}:  # As COCO's test-dev is.
        return "test"
    return named.pop() if len(named) == 1 and len(words) <= 3 else None


def split_field(value: object) -> str | None:
    if value is None or value == "":
        return None
    if value == DRAFT:  # As `raycap ingest` and `raycap.read` give it.
        return DRAFT
    if (split := stated_split(value)) is None:
        cause = f"its split is {value!r}, not train, val or test"
        if difflib.get_close_matches(str(value)[:100], SPLITS, cutoff=0.75):  # A slip, like tset.
            raise BadSample(cause)
        raise Ambiguous(
            f"{cause}. Rename it, name another field with "
            "--split-column, or leave such images out with --set data.max_rejected=SHARE"
        )
    return split


def split_in(fields: dict[str, Any], name: str | None, search: bool) -> str | None:
    """The split in the field `name`. If that is empty, `search` tries such as `subset`."""
    if (stated := split_field(fields.get(name or ""))) or not search:
        return stated
    for record in (fields, *(value for value in fields.values() if isinstance(value, dict))):
        for other, value in record.items():
            if isinstance(value, str) and is_split_field(other):
                # A `dataset` of coco_val2014 only says where the image is from.
                split = stated_split(value) if _SPLIT_FIELD.search(other) else parse_split(value)
                if split:
                    return split
    return None


@functools.lru_cache(maxsize=1024)
def is_split_field(name: str) -> bool:
    """Not `label` or `category`, in which a train is a vehicle."""
    return bool(_SPLIT_FIELD.search(name) or _VAGUE_SPLIT_FIELD.search(name))


def id_field(fields: object, name: str = "image_id") -> int | str:
    value = fields.get(name) if isinstance(fields, dict) else None
    if isinstance(value, float) and value.is_integer():  # As pandas and MATLAB write them.
        return int(value)
    if not isinstance(value, int | str):
        raise BadSample(f"has no {name}")
    return value


def caption_list(value: object) -> list[str]:
    captions = [value] if isinstance(value, str) else value
    if not isinstance(captions, list) or not all(isinstance(text, str) for text in captions):
        raise BadSample("its caption is neither text nor a list of texts")
    _check_unicode("".join(captions), "caption")
    return list(captions)


def tag_list(value: object) -> list[str]:
    """Parse a list, or text with commas or semicolons. Bad tags are ignored, never an error."""
    listed = re.split("[,;]", value) if isinstance(value, str) else value
    if not isinstance(listed, list):
        return []
    names = (normalise(tag) for tag in listed if isinstance(tag, str))
    return list(dict.fromkeys(" ".join(words) for words in names if words))


def with_words(captions: Iterable[str]) -> list[str]:
    # Most captions start with a letter a-z, so they need not be tokenised here.
    return [text for text in captions if "a" <= text[:1].lower() <= "z" or normalise(text)]


def lacks_level(entry: Entry, level: str) -> bool:
    """A sample can carry sentences and paragraphs, and a model learns one of these two levels."""
    return not (entry.paragraphs if level == "paragraph" else entry.captions)


def check_level(lacking: int, images: int, level: str, config: DataConfig) -> None:
    """Stop if only some images have texts of that level, as a model would learn a mixture."""
    others = "captions" if level == "paragraph" else "paragraphs' sentences"
    if 0 < lacking < images and not config.mix_levels:
        raise RaycapError(
            f"{lacking:,} of {images:,} images have no {level}, which model.level asks for. "
            f"Add theirs, or use their {others} with --set data.mix_levels=true."
        )
    if lacking:
        say(f"data: {lacking:,} images have no {level}, so their {others} serve")


def texts_at(entry: Entry, level: str) -> list[str]:
    """The entry's sentences or paragraphs. If it has none at that level, use the other kind."""
    if level == "paragraph":
        return entry.paragraphs or entry.captions
    return entry.captions or [part for text in entry.paragraphs for part in split_sentences(text)]


def sentences_to_parse(entry: Entry, level: str) -> list[str]:
    texts = texts_at(entry, level)
    if level == "sentence":
        return texts
    return [sentence for text in texts for sentence in split_sentences(text)]


def take_parses(entry: Entry, level: str, parses: Iterator[Decomposition]) -> list[Decomposition]:
    """Consume the parses of `sentences_to_parse`, and group them into one for each text."""
    texts = texts_at(entry, level)
    if level == "sentence":
        return [next(parses) for _ in texts]
    return [Decomposition.paragraph(next(parses) for _ in split_sentences(text)) for text in texts]


def _check_unicode(text: str, what: str) -> None:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        if "\udc80" <= half[0] <= "\udcff":
            raise BadSample(f"its {what} holds a byte that is not UTF-8")
        raise BadSample(f"its {what} holds half of a Unicode surrogate pair")


def _check_nesting(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        inner = (v for one in level for v in (one.values() if isinstance(one, dict) else one))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise BadSample(f"its fields are nested over {MAX_NESTING} deep")
