"""The rule by which `default` chooses a recipe, and the table of costs and scores that it reads.

It takes the best captions that can be had in about an hour. Times follow from sizes alone, with no
trial, so the same data on the same machines always gets the same model. They may be off by half.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raycap.config import Config
from raycap.recipes import changed
from raycap.stages.scaling import fewer_reward_epochs


@dataclass(frozen=True)
class Candidate:
    """Times are seconds for one image, on two CPU cores without bf16, with Flickr8k's captions."""

    encode: float  # Any image.
    epoch: float  # A training image, with its share of the validation after each epoch.
    tune: float  # A validation image.
    evaluate: float  # A test image.
    cache: float  # Kilobytes of features for an image.
    memory: float  # Gigabytes at the peak, of all processes.
    cider: tuple[float, float, float]  # After training on each number of _TRAINING_IMAGES.


_TRAINING_IMAGES = (30, 300, 6000)
# By recipe. A run's stages.json gives the four times. The scores that docs/results.md lacks are
# extrapolated from those that it has, and serve only to rank the candidates.
CANDIDATES = {
    #                   encode epoch tune evaluate cache memory  cider
    "vlm-500m": Candidate(1.9, 2.9, 2.9, 2.4, 123, 11.2, (0.75, 0.88, 1.02)),
    "vlm": Candidate(1.9, 1.6, 2.6, 1.6, 74, 7.9, (0.70, 0.79, 0.93)),
    "best": Candidate(0.28, 0.019, 0.11, 0.02, 77, 5, (0.3, 0.63, 0.90)),
    "large": Candidate(0.28, 0.017, 0.02, 0.02, 1.5, 5, (0.25, 0.6, 0.88)),
    "fast": Candidate(0.05, 0.008, 0.03, 0.1, 38, 4, (0.15, 0.38, 0.68)),
}

_ABOUT_AN_HOUR, _OUT_OF_REACH = 65 * 60, 12 * 3600
_START_UP = 120
_FLICKR_WORDS = 54  # In all the captions of an image.
_BF16_GAIN = 2  # For a vlm.
_CORES_A_GPU = 60  # Derived from FLOPs and kernel launches: no GPU has been timed.
_USABLE_MEMORY = 0.9
# Among fewer validation images, the best of several decoding settings is only the luckiest.
_IMAGES_TO_TUNE = 30
_UNTUNED = {"tune.skeleton_gamma": [0.0], "tune.attribute_gamma": [0.0]}
_ONE_EPOCH = {"train.phases.0.epochs": 1}


@dataclass(frozen=True)
class Workload:
    train: int  # Images.
    val: int
    test: int
    words: float = _FLICKR_WORDS  # In all the captions of an image.
    english: bool = True

    @property
    def images(self) -> int:
        return self.train + self.val + self.test


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    memory: float  # Bytes, of the smallest machine that would run the model.
    bf16: bool = False  # Whether all the CPUs have those instructions.
    cache: float = math.inf  # The bytes that features may take.

    def __str__(self) -> str:
        count, unit = (self.gpus, "GPU") if self.gpus else (self.cores, "CPU core")
        return f"{_count(count, unit)} with {self.memory / 1e9:,.0f} GB of memory"


@dataclass(frozen=True)
class Choice:
    """As run.json stores it."""

    recipe: str
    settings: dict[str, Any]  # Those that it changes in the recipe, by dotted name.
    reason: str
    alternative: str


@dataclass(frozen=True)
class _Option:
    recipe: str
    is_pretrained: bool
    seconds: float
    cider: float
    obstacle: str  # Why it cannot be taken, however long one would wait. Or empty.
    settings: dict[str, Any] = field(default_factory=dict)


def choose(
    configs: Mapping[str, Config],
    given: Collection[str],
    work: Workload,
    hardware: Hardware,
    offline: Collection[str] = (),
) -> Choice:
    """One of the `configs`, which are candidates by recipe, each with the user's settings.

    Those settings are named in `given`. The `offline` recipes' models cannot be downloaded.
    """

    def option(recipe: str, settings: dict[str, Any]) -> _Option:
        for_size, _ = fewer_reward_epochs(configs[recipe], work.train, given)
        config = changed(configs[recipe], for_size, recipe)
        return _option(recipe, config, settings, work, hardware, recipe in offline)

    whole = [option(recipe, {}) for recipe in configs]
    # With more images, one epoch has as many steps as two have with fewer.
    may_shorten = not _ONE_EPOCH.keys() & {*given}
    short = [option(x.recipe, _ONE_EPOCH) for x in whole if x.is_pretrained and may_shorten]
    possible = [x for x in whole + short if x.is_pretrained and not x.obstacle]
    in_time = [x for x in possible if x.seconds <= _ABOUT_AN_HOUR]
    chosen = max(in_time + _from_scratch(whole), key=lambda x: x.cider, default=None)
    # The user's settings have asked for a pretrained model, and none fits.
    chosen = chosen or min(whole, key=lambda x: (bool(x.obstacle), x.seconds))

    settings = dict(chosen.settings)
    if chosen.is_pretrained and work.val < _IMAGES_TO_TUNE:
        settings |= {name: values for name, values in _UNTUNED.items() if name not in given}
    reason = _reason(chosen, whole, work, hardware)
    return Choice(chosen.recipe, settings, reason, _alternative(chosen, whole))


def _from_scratch(options: list[_Option]) -> list[_Option]:
    """`best`, or `large` once the time or the cache of `best` is out of reach."""
    by_recipe = {x.recipe: x for x in options if not x.is_pretrained}
    best, large = by_recipe.get("best"), by_recipe.get("large")
    if large and (not best or best.obstacle or best.seconds > _OUT_OF_REACH):
        return [large]
    return [best] if best else []


def _option(
    recipe: str,
    config: Config,
    settings: dict[str, Any],
    work: Workload,
    hardware: Hardware,
    is_offline: bool,
) -> _Option:
    row, is_pretrained = CANDIDATES[recipe], config.model.capabilities.pretrained
    shortened = changed(config, settings, recipe)
    seen = work.train * _epochs(shortened) / _epochs(config)
    cider = float(np.interp(math.log(max(seen, 1)), np.log(_TRAINING_IMAGES), row.cider))
    features = 1e3 * row.cache * work.images
    obstacle = ""
    if is_pretrained and not work.english:
        obstacle = "writes only English well, and these captions do not look English"
    elif is_pretrained and config.data.drafts:
        obstacle = "is no student for data.drafts, which teach a small model"
    elif is_pretrained and 1e9 * row.memory > _USABLE_MEMORY * hardware.memory:
        obstacle = f"needs {row.memory / _USABLE_MEMORY:.0f} GB of memory"
    elif is_offline:
        obstacle = "has a model that is not on this machine and cannot be downloaded"
    elif features > hardware.cache:
        obstacle = f"would cache {features / 1e9:,.1f} GB of features"
    seconds = _seconds(row, shortened, work, hardware)
    return _Option(recipe, is_pretrained, seconds, cider, obstacle, settings)


def _epochs(config: Config) -> int:
    return sum(phase.epochs for phase in config.training.phases)


def _seconds(row: Candidate, config: Config, work: Workload, hardware: Hardware) -> float:
    """For the whole run. Training gains less from more devices than the other stages do."""
    text = (1 + work.words / _FLICKR_WORDS) / 2  # About half of the work is for the image itself.
    trials = max(len(config.trial_settings()), 1)
    training = row.epoch * text * work.train * _epochs(config) * trials
    validation = min(work.val, config.train.validation_images)
    captioning = (row.tune * validation + row.evaluate * work.test) * max(text, 1)
    others = row.encode * work.images + captioning
    if hardware.gpus:
        devices, speed = float(hardware.gpus), _CORES_A_GPU / 2
    else:
        is_faster = hardware.bf16 and config.model.capabilities.pretrained
        devices, speed = hardware.cores / 2, _BF16_GAIN if is_faster else 1
    return _START_UP + (others / devices + training / min(devices, math.sqrt(devices))) / speed


def _reason(chosen: _Option, options: list[_Option], work: Workload, hardware: Hardware) -> str:
    epochs = " for one epoch" if chosen.settings else ""
    sentences = [
        f"For {_count(work.train, 'training image')} on {hardware}, raycap chose "
        f"`{chosen.recipe}`{epochs}, which should take about {_time(chosen.seconds)}."
    ]
    better = [x for x in options if x.cider > chosen.cider]
    for x in better:
        cause = x.obstacle or f"would take about {_time(x.seconds)}"
        sentences.append(f"`{x.recipe}` {cause}.")
    if not better:
        sentences.append("No other candidate should write better captions.")
    if unfit := [f"`{recipe}`" for recipe in CANDIDATES.keys() - {x.recipe for x in options}]:
        sentences.append(f"The settings that you gave do not apply to {', '.join(sorted(unfit))}.")
    return " ".join(sentences)


def _alternative(chosen: _Option, options: list[_Option]) -> str:
    possible = [x for x in options if not x.obstacle]
    kinds = {
        "For better captions": [
            x for x in possible if x.cider > chosen.cider and x.seconds <= _OUT_OF_REACH
        ],
        "For a quicker run and worse captions": [
            x for x in possible if x.seconds <= chosen.seconds / 2
        ],
    }
    sentences = []
    for purpose, fitting in kinds.items():
        if best := max(fitting, key=lambda x: x.cider, default=None):
            sentences.append(f"{purpose}, use --recipe {best.recipe} ({_time(best.seconds)}).")
    return " ".join(sentences) or "`raycap recipes` lists the other recipes."


def _time(seconds: float) -> str:
    if seconds < 100 * 60:
        return _count(round(seconds / 60), "minute")
    hours = round(seconds / 3600)
    return f"{hours} hours" if hours < 48 else f"{round(hours / 24):,} days"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
