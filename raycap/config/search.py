"""The search over training settings: its space, and drawing the trials from it."""

import math
import random
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from raycap.config.data import TextConfig
from raycap.config.model import ModelConfig
from raycap.config.section import Count, Section
from raycap.config.training import Phase, TrainConfig

Settings = dict[str, Any]  # By dotted name.

# The other settings change the data, or what a trial's epochs and scores mean.
_SEARCHABLE = re.compile(
    r"model\.(?!(?:family|level|decoder|name|dtype|processor|fast)$)\w+"
    r"|text\.\w+_threshold"
    r"|train\.batch_size"
    r"|train\.phases\.\d+\.(?!name$|trains$|objective$|features$|epochs$)\w+"
)


class Choices(Section):
    """What one setting may be: a list of values, a range, or a domain of Ray Tune's."""

    values: Annotated[list[Any], Field(min_length=1)] | None = None
    uniform: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    log: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    domain: str | None = None  # Describes one of Tune's, given from Python.

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.values, self.uniform, self.log, self.domain].count(None) != 3:
            raise ValueError("give a list of values, {uniform: [low, high]} or {log: [low, high]}.")
        low, high = self.uniform or self.log or (1, 2)
        if low >= high or (self.log and low <= 0):
            raise ValueError("a range is [low, high], and a log range lies above 0.")
        return self

    @property
    def extremes(self) -> list[Any]:
        return self.values or self.uniform or self.log or []

    def draw(self, generator: random.Random, integer: bool) -> Any:
        if self.values:
            return generator.choice(self.values)
        low, high = self.extremes
        if self.uniform:
            drawn = generator.uniform(low, high)
        else:
            drawn = math.exp(generator.uniform(math.log(low), math.log(high)))
        if integer:
            return round(drawn)
        return min(max(float(f"{drawn:.3g}"), low), high)


class SearchConfig(Section):
    """A hyperparameter search. With a `space`, the best trial becomes the run's model."""

    space: dict[str, Choices] = {}
    """Maps a setting's dotted name to a list of values, `{uniform: [low, high]}` or `{log: [low,
    high]}`"""
    trials: Annotated[int, Field(ge=1, le=1000)] = 8
    """Number of trials, each of which trains a model"""
    grace: Count = 2
    """Epochs before a weak trial can be stopped"""
    reduction: Annotated[int, Field(ge=2)] = 3
    """How hard the ASHA scheduler prunes: with 3, the best third of the trials train three times as
    long"""

    @field_validator("space", mode="before")
    @classmethod
    def _of_training_settings(cls, space: Any) -> Any:
        if not isinstance(space, dict):
            return space
        space = dict(_dotted("", space))
        for name in space:
            if not _SEARCHABLE.fullmatch(name):
                raise ValueError(
                    f"'{name}' cannot be searched. A space takes dotted names such as "
                    "model.dropout, train.batch_size or train.phases.0.learning_rate."
                )
        return {name: {"values": x} if isinstance(x, list) else x for name, x in space.items()}

    def draws(
        self,
        seed: int,
        model: ModelConfig,
        add_domains: Callable[[Settings], list[Settings]] = lambda settings: [settings],
    ) -> list[Settings]:
        """The same trials each time, so that a search can resume. A small space gives fewer.

        `add_domains` completes a sample with Tune's domains. A grid makes several trials of it.
        """
        generator = random.Random(seed)
        space = [(key, x) for key, x in sorted(self.space.items()) if not x.domain]
        integers = {key for key, _ in space if is_integer_setting(key, model)}
        drawn: list[Settings] = []
        for _ in range(100 * self.trials):
            variants = add_domains({key: x.draw(generator, key in integers) for key, x in space})
            wanted = self.trials * len(variants)
            for settings in variants:
                if len(drawn) < wanted and settings not in drawn:
                    drawn.append(settings)
            if len(drawn) == wanted:
                break
        return drawn


def is_integer_setting(name: str, model: ModelConfig) -> bool:
    sections: list[type[Section]] = [type(model), TextConfig, TrainConfig, Phase]
    fields = (section.model_fields.get(name.rpartition(".")[2]) for section in sections)
    return any(re.search(r"\bint\b", str(field.annotation)) for field in fields if field)


def _dotted(prefix: str, space: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """`--set search.space.model.dropout=…` nests the name, and so may a recipe."""
    for key, inner in space.items():
        name = f"{prefix}{key}"
        if isinstance(inner, dict) and inner and not _SEARCHABLE.fullmatch(name):
            yield from _dotted(f"{name}.", inner)
        else:
            yield name, inner
