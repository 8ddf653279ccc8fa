"""Settings for searching and scoring captions."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from raycap.config.section import Positive, Probability, Section
from raycap.migrations import WHEN_ABSENT

Grid = dict[str, list[float]]  # The values to try for each setting.
Prompt = Annotated[str, Field(max_length=4000)]
MOST_WORDS, MOST_ATTRIBUTES, MOST_SENTENCES, MOST_TOKENS = 1000, 50, 50, 2048
Beam = Annotated[int, Field(ge=1, le=100)]
_LARGEST_GAMMA = 1e30  # Its sum over the longest caption must fit a 32-bit float.


def _summable(gamma: float) -> float:
    if abs(gamma) > _LARGEST_GAMMA:
        raise ValueError(f"{gamma:g} would overflow the scores. Useful values are -1 to 1.5.")
    return gamma


Gamma = Annotated[float, AfterValidator(_summable)]
Setting = float | str | Sequence[str] | None  # A value for `DecodeConfig.updated`.

CONSTRAINTS = frozenset({"max_chars", "ban", "require", "prefix"})
MOST_BANNED, MOST_REQUIRED = 1000, 4  # Each required phrase widens the search.
LONGEST_PHRASE, LONGEST_PREFIX = 60, 200  # In characters.
# Line breaks, tabs, semicolons and commas of any script, but not the comma in 1,000.
_SEPARATOR = re.compile(r"[\n\r\t;\u2028\u3001\uff0c\uff1b\u060c\u061b]|(?<!\d),|,(?!\d)")
_BULLET = re.compile(r"^(?:[-*\u2022\u2013] |\d{1,3}[.)] )+")
_QUOTED = re.compile(r"""["'\u2018\u201c]+([^"\u201c\u201d]*?)["'\u2019\u201d]+""")


def _one_line(text: str, longest: int) -> str:
    text = " ".join(text.split())
    if len(text) > longest:
        raise ValueError(f"'{text[:20]}…' has {len(text):,} characters, and {longest} is the most.")
    if not text.isprintable():
        raise ValueError(f"{text!r} holds a character that cannot be printed.")
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _entry(text: str) -> str:
    """Without what a pasted list adds: a byte order mark, a bullet or a number, and quotes."""
    text = _BULLET.sub("", _one_line(text.replace("\ufeff", ""), LONGEST_PHRASE))
    quoted = _QUOTED.fullmatch(text)
    return _entry(quoted[1]) if quoted else text


def _phrases(most: int) -> AfterValidator:
    def split(given: tuple[str, ...]) -> tuple[str, ...]:
        parts = (_entry(part) for text in given for part in _SEPARATOR.split(text))
        phrases = tuple(dict.fromkeys(filter(None, parts)))
        if len(phrases) > most:
            raise ValueError(f"{len(phrases):,} words or phrases, and {most:,} is the most.")
        for phrase in phrases:
            if not any(map(str.isalnum, phrase)):
                raise ValueError(f"'{phrase}' holds no word.")
        return phrases

    return AfterValidator(split)


def _prefix(text: str | None) -> str | None:
    return _one_line(text or "", LONGEST_PREFIX) or None


Phrases = Annotated[tuple[str, ...], BeforeValidator(_listed)]


def combinations(grid: Grid) -> list[dict[str, float]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


class DecodeConfig(Section):
    """How captions are searched for. A flat model reads the skeleton's settings."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # For `--help` and the HTTP API.
    left_out_of_keys = WHEN_ABSENT["decode"]

    skeleton_beam: Beam = 5
    """Beam size for the skeleton"""
    skeleton_gamma: Gamma = 0.1
    """Bonus for each skeleton word. Higher names more things."""
    skeleton_words: Annotated[int, Field(ge=1, le=MOST_WORDS)] = 16
    """Maximum skeleton words per sentence. A new run raises it if its captions are longer."""
    attribute_beam: Beam = 2
    """Beam size for the attributes"""
    attribute_gamma: Gamma = 0.9
    """Bonus for each attribute word. Higher describes each thing in more detail."""
    attribute_words: Annotated[int, Field(ge=0, le=MOST_ATTRIBUTES)] = 8
    """Maximum attributes per skeleton word"""
    stop_threshold: Probability = 0.5
    """A paragraph ends when its stop probability exceeds this. Higher writes more sentences."""
    sentences: Annotated[int, Field(ge=1, le=MOST_SENTENCES)] = 6
    """Maximum sentences of a paragraph, or of a `vlm` caption"""
    candidates: Beam = 1
    """Add attributes to this many skeletons, and keep the best whole caption"""
    no_repeat: Annotated[int, Field(ge=0, le=10)] = 3
    """Forbid repeating this many words in a row within a sentence. 0: off."""
    repeat_penalty: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Above 0, a repeated word earns no bonus and costs this much log-probability. Articles and the
    like are exempt."""
    top_p: Probability = 0.0
    """Above 0, use nucleus sampling instead of beam search"""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Temperature for `top_p` sampling. Higher is more varied."""
    prompt: Prompt | None = None
    """`vlm` only: the instruction to caption with. By default, the one it was trained with."""
    max_tokens: Annotated[int, Field(ge=1, le=MOST_TOKENS)] | None = None
    """`vlm` only: maximum tokens. By default 1.5 times a long training caption, and at least
    64."""
    plain: bool = False
    """Write in lower case, without punctuation"""
    max_chars: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Maximum characters of a caption"""
    ban: Annotated[Phrases, _phrases(MOST_BANNED)] = ()
    """Words or phrases that no caption may contain, in any case or as a plural"""
    require: Annotated[Phrases, _phrases(MOST_REQUIRED)] = ()
    """Words or phrases that every caption must contain"""
    prefix: Annotated[str | None, AfterValidator(_prefix)] = None
    """The text that every caption starts with"""

    @property
    def constraints(self) -> list[str]:
        """The names of the constraints that are set."""
        return [name for name, value in self if name in CONSTRAINTS and value]

    def updated(self, **settings: Setting) -> "DecodeConfig":
        given = {name: value for name, value in settings.items() if value is not None}
        return DecodeConfig.checked(self.model_dump() | given, "decoding settings")

    def for_sampling(self, temperature: float) -> "DecodeConfig":
        """Sample from the model's own distribution: no dial pushes, and repeats are allowed."""
        neutral = {"skeleton_gamma": 0, "attribute_gamma": 0, "stop_threshold": 0.5, "no_repeat": 0}
        return self.unconstrained().updated(
            top_p=1, temperature=temperature, repeat_penalty=0, plain=True, **neutral
        )

    def unconstrained(self) -> "DecodeConfig":
        return DecodeConfig(**self.model_dump(exclude=set(CONSTRAINTS)))

    @property
    def max_words(self) -> int:
        """The most words in any one sequence that a search writes."""
        return max(self.skeleton_words, self.attribute_words)


# For a model that is not the run's result: a scaffold, or a pretrained model as it is. Stored keys
# hold these values.
PLAIN_BEAM_SEARCH = DecodeConfig(skeleton_beam=3, attribute_words=5, no_repeat=0, repeat_penalty=0)


class TuneConfig(Section):
    left_out_of_keys = WHEN_ABSENT["tune"]

    skeleton_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 3, 5]
    """Values to try"""
    skeleton_gamma: Annotated[list[Gamma], Field(min_length=1)] = [0.1, 0.4, 0.7, 1.0]
    """Values to try"""
    attribute_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 2]
    """Values to try"""
    attribute_gamma: Annotated[list[Gamma], Field(min_length=1)] = [0.0, 0.5, 0.9, 1.3]
    """Values to try"""
    stop_threshold: Annotated[list[Probability], Field(min_length=1)] = [0.3, 0.5, 0.7]
    """Values to try"""
    words: Positive | None = None
    """The mean caption length to aim for, in words. Null: any."""
    words_within: Positive = 0.5
    """Tolerance around that length, in words"""

    def grid(self, settings: Collection[str]) -> Grid:
        """The values to try for those `settings` that have any. The slowest beams come first."""
        return {name: sorted(set(x), reverse=True) for name, x in self if name in settings}


class EvaluateConfig(Section):
    """These may change when a run resumes, which then scores again."""

    java: bool = True
    """Also compute METEOR and SPICE, if Java is installed"""
    time_limit: Positive | None = None
    """Timeout for each Java scorer, in seconds. Null: 600, plus 1 per caption and reference."""
