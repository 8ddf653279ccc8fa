"""The settings that a run gets: a new one from its recipe and its data, a resumed one its own.

With `default`, a new run gets the candidates that the user's settings leave open, of which
`choice.py` takes one. It also warns of settings that the user gave and that have no effect.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from raycap.config import Config, Ignored, WordCounts
from raycap.data.cache import DatasetIndex, sample_of
from raycap.errors import RaycapError
from raycap.progress import describe_settings, say, warn_of_ignored
from raycap.recipes import (
    Layer,
    assigned,
    changed,
    from_layers,
    load_config,
    read_layers,
    recipe_names,
    trial_configs,
)
from raycap.runs.folder import RunFolder, differences, dotted_settings
from raycap.stages import scaling
from raycap.stages.candidates import CANDIDATES
from raycap.storage import Location
from raycap.text.decompose import ParsedCaption
from raycap.text.word_counts import english_warning

if TYPE_CHECKING:
    from raycap.models.folder import ModelFolder

_MOST_LISTED = 3
_IMAGES_FOR_LENGTHS = 6000
# Of `encoder` and `model`, only these settings mean the same whatever the model's size.
_FOR_ANY_SIZE = ("model.family", "model.level", "model.prompt")


@dataclass(frozen=True)
class RunSettings:
    config: Config
    recipe: str = "default"  # The built-in one that the command names, or that its file extends.
    given: Collection[str] = ()  # The dotted names that the user set, even if to their default.
    # By recipe, if the model is yet to be chosen. Until then `config`, which is `basic` if that
    # takes the user's settings, serves to read the data.
    candidates: Mapping[str, Config] = field(default_factory=dict)


def settings_for(
    run: RunFolder, recipe: str, overrides: Mapping[str, Any], overwrite: bool = False
) -> RunSettings:
    resumes = run.record.exists() and not overwrite
    if recipe == "default" and not resumes:
        deciding = _deciding_names(overrides)
        if not deciding and (undecided := _undecided(overrides)):
            return undecided
        recipe, overrides = _decided(overrides)
        if deciding:
            say(f"model: As {deciding[0]} is set, the run builds on the recipe `{recipe}`.")
    elif recipe == "default" and _began_with(run) in recipe_names():
        recipe = _began_with(run)
    layers = read_layers(recipe, overrides)
    built_in = next((layer.source for layer in reversed(layers) if layer.is_built_in), "default")
    config = _resumed(run, layers, built_in) if resumes else _new(layers)
    given = _given_names(layers)
    warn_of_ignored(*_ignored_settings(config, given))
    return RunSettings(config, built_in, given)


def _undecided(overrides: Mapping[str, Any]) -> RunSettings | None:
    """The candidates that read the most of the user's settings. None if none can take them."""
    given = _given_names(read_layers("default", overrides))
    valid, unread = {}, {}
    for recipe in ("basic", *CANDIDATES):
        with contextlib.suppress(RaycapError):  # If no recipe takes a setting, `basic` says why.
            config = load_config(recipe, overrides)
            ignored, named = _ignored_settings(config, given)
            if config.model.family == load_config(recipe).model.family:
                valid[recipe], unread[recipe] = config, len(ignored.keys() & named)
    # `fast` is only ever named as an alternative, so it does not keep the choice open.
    counts = [count for recipe, count in unread.items() if recipe not in ("basic", "fast")]
    if not counts:
        return None
    candidates = {x: valid[x] for x in CANDIDATES if x in valid and unread[x] <= min(counts)}
    warn_of_ignored(*_ignored_settings(next(iter(candidates.values())), given))
    return RunSettings(next(iter(valid.values())), "default", given, candidates)


def _set_or_searched(overrides: Mapping[str, Any]) -> list[str]:
    return [name.removeprefix("search.space.") for name in _dotted_names(dict(overrides))]


def _deciding_names(overrides: Mapping[str, Any]) -> list[str]:
    """The settings that are written for one particular model."""
    return [
        name
        for name in _set_or_searched(overrides)
        if name in ("train.start_from", "train.phases")
        or (name.startswith(("encoder.", "model.")) and name not in _FOR_ANY_SIZE)
    ]


def _decided(overrides: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The plain recipe of the family that the settings decide, and the settings to put on it."""
    names = _set_or_searched(overrides)
    of_vlm, of_basic = (dict(load_config(x).model).keys() for x in ("vlm", "basic"))
    of_model = {name.split(".")[1] for name in names if name.startswith("model.")}
    if "model.family" not in names and of_model & (of_vlm - of_basic):
        family = "vlm"
    else:
        config = load_config("basic", overrides)
        family = config.model.family
        if config.train.start_from and "model.family" not in names:
            family = _start_of(config).config().family
            overrides = {"model.family": family, **overrides}
    return ("vlm" if family == "vlm" else "basic"), overrides


def _start_of(config: Config) -> "ModelFolder":
    # Imported here, so that a mistake in the settings is reported before torch loads.
    from raycap.models.folder import ModelFolder

    return ModelFolder.find(Location.of(str(config.train.start_from)))


def _began_with(run: RunFolder) -> str:
    """The built-in recipe. The first runs recorded none, but are mostly named after theirs."""
    return str(run.read(run.record)["recipe"] or run.place.name)


def _new(layers: list[Layer]) -> Config:
    """The encoder and sizes of `train.start_from` are the defaults of a run that starts from it."""
    config = from_layers(layers)
    if not config.train.start_from:
        return config
    start = _start_of(config)
    chosen = {name for layer in layers for name in _dotted_names(layer.values)}
    needed = start.settings_to_match(config.model)
    left_open = {name: value for name, value in needed.items() if name not in chosen}
    return changed(config, left_open, f"train.start_from {start.place}")


def _resumed(run: RunFolder, layers: list[Layer], built_in: str) -> Config:
    """The run's config.yaml, with what the user sets on top. The run refuses most such changes.

    The built-in recipe that it began with is not read again, as a release may have changed it.
    """
    began_with = _began_with(run)
    applied = [layer for layer in layers if built_in != began_with or not layer.is_built_in]
    stored = run.load_config()
    try:
        config = assigned(stored, (x for layer in applied for x in layer.values.items()), "--set")
    except RaycapError:
        return from_layers(layers)  # It names the mistake, or else the run refuses the result.
    with contextlib.suppress(RaycapError):  # Without the run, the command may be incomplete.
        kept = differences(config, _new(layers), exclude={"resources": True})
        chosen = run.read(run.record).get("choice", {}).get("settings", {})
        kept = {name: values for name, values in kept.items() if name not in chosen}
        if kept and not differences(stored, config):
            listed = {name: old for name, (old, _) in list(kept.items())[:_MOST_LISTED]}
            more = ", …" if len(kept) > _MOST_LISTED else ""
            say(
                f"Note: {run.place} keeps the settings of its config.yaml "
                f"({describe_settings(listed)}{more}). --overwrite would start it anew."
            )
    return config


def changes_for_data(config: Config, index: DatasetIndex, given: Collection[str]) -> dict[str, Any]:
    """What a new run changes to suit its data, by dotted name. What the user chose stays."""
    images = index.size("train")
    rows = sample_of(index.blocks("train"), _IMAGES_FOR_LENGTHS) if images else []
    captions = [caption for row in rows for caption in row.captions]
    changes, reasons = choose_for_data(config, images, index.word_counts, given, captions)
    for reason in reasons:
        say(f"Note: {reason}")
    return changes


def choose_for_data(
    config: Config,
    images: int,
    word_counts: WordCounts,
    given: Collection[str],
    captions: Sequence[ParsedCaption] = (),
) -> tuple[dict[str, Any], list[str]]:
    """The changes for that many training images with those words, and the reasons for them.

    `captions` are a sample, which shows how long they are.
    """
    for_language, language_reason = config.model.changes_for_data(config.text, word_counts)
    if language_reason and "model.decoder" in given:
        for_language, language_reason = {}, ""
    for_language = _without(for_language | _without_pairs(config, word_counts), given)
    config = changed(config, for_language, "the captions' language")

    needed = config.model.lengths_needed(captions)
    for_words: dict[str, Any] = {k: x for k, x in needed.items() if x > attrgetter(k)(config)}
    if not config.train.start_from:  # Its weights have their sizes already.
        for_words |= config.model.changes_for_size(config.text, word_counts)
    for_words = _without(for_words, given)
    words_reason = f"To suit its captions, this run has {describe_settings(for_words)}."

    for_reward, reward_reason = scaling.fewer_reward_epochs(config, images, given)
    config = changed(config, for_reward, "the number of images")
    for_images, images_reason = scaling.changes_for_size(config, images, given)
    reasons = language_reason, words_reason if for_words else "", reward_reason, images_reason
    return for_language | for_words | for_reward | for_images, list(filter(None, reasons))


def _without_pairs(config: Config, word_counts: WordCounts) -> dict[str, Any]:
    """Pairs comes from the parses, and so means nothing if the parser knows only English."""
    text = config.text
    words = Counter(word_counts["skeleton"]) + Counter(word_counts["attributes"])
    is_foreign = text.language != "auto" or english_warning(words)
    if text.language == "en" or text.has_own_parser or not is_foreign:
        return {}
    rewarded = (number for number, phase in enumerate(config.train.phases) if phase.pairs_weight)
    changes: dict[str, Any] = {f"train.phases.{number}.pairs_weight": 0.0 for number in rewarded}
    if "Pairs" in config.train.select_by:
        changes["train.select_by"] = "CIDEr"
    return changes


def _without(changes: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name not in given}


def _given_names(layers: list[Layer]) -> list[str]:
    """Built-in recipes do not count: one list of settings there serves a model and its baseline."""
    given: list[str] = []
    for layer in (layer for layer in layers if not layer.is_built_in):
        names = _unlike_defaults(layer) if layer.is_whole else list(_dotted_names(layer.values))
        if "train.phases" in names:  # New phases replace all the old ones.
            given = [name for name in given if not name.startswith("train.phases.")]
        given += names
    return list(dict.fromkeys(given))


def _unlike_defaults(layer: Layer) -> list[str]:
    """What a person chose in a run's config.yaml: not a default, nor a value of its recipe."""
    config, run = from_layers([layer]), RunFolder(Location.of(layer.source).parent)
    names = _dotted_names(config.model_dump(exclude_defaults=True))
    unchosen = set(config.model.other_defaults)
    if (recipe := run.read(run.record).get("recipe")) in recipe_names():
        of_recipe = load_config(recipe)
        unchosen |= dotted_settings(of_recipe, {}).keys() - differences(of_recipe, config, {})
    return [name for name in names if name not in unchosen]


def _dotted_names(values: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    """The names of the sections and settings in `values`, at every depth."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        yield name
        if name == "train.phases" and isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{name}.")


def _ignored_settings(config: Config, given: Collection[str]) -> tuple[Ignored, list[str]]:
    """Those without effect, and all that the user named. One trial's use counts as an effect."""
    first, *others = (trial.ignored_settings() for trial in trial_configs(config) or [config])
    ignored = {name: why for name, why in first.items() if all(name in x for x in others)}
    searched = config.search.space
    replaced = {name: "search.space sets it for each trial" for name in searched if name in given}
    return replaced | ignored, list(dict.fromkeys([*given, *searched]))
