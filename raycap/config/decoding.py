"""Settings for searching and scoring captions."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from raycap.config.section import ADDED, Positive, Probability, Section

Grid = dict[str, list[float]]  # The values to try for each setting.
Beam = Annotated[int, Field(ge=1, le=100)]


class DecodeConfig(Section):
    """How captions are searched for. A flat model reads the skeleton's settings."""

    skeleton_beam: Beam = 5
    """Beam size"""
    skeleton_gamma: float = 0.1
    """Added to the log-probability for each word (Eq. 7). Higher names more things."""
    skeleton_words: Annotated[int, Field(ge=1, le=200)] = 16
    """The longest skeleton of a sentence"""
    attribute_beam: Beam = 2
    """Beam size"""
    attribute_gamma: float = 0.9
    """Higher describes each thing more"""
    attribute_words: Annotated[int, Field(ge=0, le=50)] = 5
    """The most attribute words before one skeleton word"""
    stop_threshold: Probability = 0.5
    """From 0 to 1. Higher writes more sentences."""
    sentences: Annotated[int, Field(ge=1, le=50)] = 6
    """The most sentences of a paragraph"""
    candidates: Annotated[Beam, ADDED] = 1
    """This many skeletons get attributes, and are [ranked with them](quality.md#decoding)"""
    no_repeat: Annotated[int, Field(ge=0, le=10), ADDED] = 0
    """Keep runs of this many words from occurring twice in a sentence. 0 allows them."""
    top_p: Annotated[Probability, ADDED] = 0.0
    """Above 0, sample each word from the likeliest ones that add up to this probability, in place
    of beam search. For captioning only, not for a run."""
    temperature: Annotated[float, Field(ge=0.01, le=100), ADDED] = 1.0
    """Of that sampling. Higher is more varied."""

    def updated(self, **settings: float | None) -> "DecodeConfig":
        given = {name: value for name, value in settings.items() if value is not None}
        return DecodeConfig.checked(self.model_dump() | given, "decoding settings")

    def for_sampling(self, temperature: float) -> "DecodeConfig":
        """Sample from the model's own distribution: no dial pushes, and repeats are allowed."""
        neutral = {"skeleton_gamma": 0, "attribute_gamma": 0, "stop_threshold": 0.5, "no_repeat": 0}
        return self.updated(top_p=1, temperature=temperature, **neutral)

    @property
    def max_words(self) -> int:
        """Of any one sequence that a search writes."""
        return max(self.skeleton_words, self.attribute_words)


class TuneConfig(Section):
    skeleton_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 3, 5]
    """Values to try"""
    skeleton_gamma: Annotated[list[float], Field(min_length=1)] = [0.1, 0.4, 0.7, 1.0]
    """Values to try"""
    attribute_beam: Annotated[list[Beam], Field(min_length=1)] = [1, 2]
    """Values to try"""
    attribute_gamma: Annotated[list[float], Field(min_length=1)] = [0.0, 0.5, 0.9, 1.3]
    """Values to try"""
    stop_threshold: Annotated[list[Probability], Field(min_length=1)] = [0.3, 0.5, 0.7]
    """Values to try"""
    words: Annotated[Positive | None, ADDED] = None
    """[Hold the search](quality.md#a-wanted-length) to captions of this mean length"""
    words_within: Annotated[Positive, ADDED] = 0.5
    """How far from that length a setting may be"""

    def grid(self, settings: Collection[str]) -> Grid:
        """For those of `settings` that can be tuned. The widest, slowest beams start first."""
        return {name: sorted(set(x), reverse=True) for name, x in self if name in settings}


class EvaluateConfig(Section):
    """These may change when a run resumes, which then scores again."""

    java: bool = True
    """Run the [Java scorers](scores.md). False leaves them out even where Java is present."""
    time_limit: Positive | None = None
    """Seconds for each of them. Null is ten minutes, and a second for each caption and
    reference."""
