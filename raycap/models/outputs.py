"""What a model returns: losses, captions, attention maps and a description of itself."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import EmptyCaption
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.text.tokens import normalise

Shape = tuple[int, int]  # Of one image's features: locations and channels.
Losses = dict[str, tuple[Tensor, int]]  # By name: a summed loss, and the tokens in the sum.


@dataclass(frozen=True)
class Hypothesis(ParsedCaption):
    """A generated caption."""

    score: float  # Its log-probability, plus γ for each word.
    # [skeleton words, locations], if the model has attention.
    attention: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    log_p: float | None = None  # The score without its bonuses. None if it has none.

    @classmethod
    def of_text(cls, text: str, score: float) -> Self:
        """For a model that does not tell attributes from skeleton words."""
        return cls(Decomposition.flat(normalise(text)), score, written=text)


@dataclass(frozen=True)
class AttentionStep:
    """A phrase or a sentence of a caption, and where the model looked for it."""

    caption: ParsedCaption
    maps: dict[str, np.ndarray]  # By the kind of attention: weights [locations].


@dataclass(frozen=True)
class ModelDescription:
    """The family's own words in the report and the model card."""

    rows: dict[str, str]  # A table of its parts and sizes.
    about: str = ""  # A paragraph of Markdown.
    attention: str = ""  # What its kinds of attention map show.
    limits: tuple[str, ...] = ()


def best_first(captions: list[Hypothesis]) -> list[Hypothesis]:
    """Each text once: different token sequences can spell the same caption."""
    distinct: dict[str, Hypothesis] = {}
    for caption in sorted(captions, key=lambda caption: -caption.score):
        distinct.setdefault(caption.text, caption)
    return list(distinct.values())


def non_empty(captions: list[Hypothesis]) -> list[Hypothesis]:
    """Those with a letter, a digit or a symbol. Raises EmptyCaption if there is none."""
    kept = [
        caption
        for caption in captions
        if any(unicodedata.category(character)[0] in "LNS" for character in caption.text)
    ]
    if not kept:
        raise EmptyCaption
    return kept


def as_asked(captions: list[Hypothesis], settings: DecodeConfig) -> list[Hypothesis]:
    """With `plain`, any family's captions are their normalised words."""
    if not settings.plain:
        return captions
    plain = [replace(caption, written=None) for caption in captions]
    return plain if settings.top_p else best_first(plain)
