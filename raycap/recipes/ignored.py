"""Warnings for settings that a user gave, and that have no effect on the run."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from raycap.config import Config, Ignored
from raycap.progress import say
from raycap.recipes import base_of, load_config, read_values, recipe_names, trial_configs
from raycap.recipes.defaults import DEFAULTS, LATEST


def given_names(recipe: str, overrides: Mapping[str, Any]) -> list[str]:
    """The dotted names of the settings that the user chose, even if at their default."""
    return list(dict.fromkeys(_apply(_given_in(recipe), overrides)))


def warn_of_ignored(config: Config, given: Collection[str]) -> None:
    """In a search, a setting counts if any trial reads it."""
    first, *others = (trial.ignored_settings() for trial in trial_configs(config) or [config])
    ignored = {name: why for name, why in first.items() if all(name in x for x in others)}
    drawn = {x: "search.space sets it for each trial" for x in config.search.space if x in given}
    warn_of(drawn | ignored, dict.fromkeys([*given, *config.search.space]))


def warn_of(ignored: Ignored, given: Collection[str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for name in filter(ignored.__contains__, given):
        by_reason.setdefault(ignored[name], []).append(name)
    for reason, names in by_reason.items():
        say(f"Warning: {', '.join(names)} {'have' if names[1:] else 'has'} no effect, as {reason}.")


def _given_in(recipe: str) -> list[str]:
    """Not raycap's own recipes, in which one list of settings serves a model and its baseline."""
    if recipe in recipe_names():
        return []
    values = read_values(recipe)
    if values.pop("format_version", None):  # A run's config.yaml lists all settings, chosen or not.
        changed = _apply([], load_config(recipe).model_dump(exclude_defaults=True))
        return [name for name in changed if name not in DEFAULTS[LATEST]]
    base = values.pop("extends", None)
    return _apply(_given_in(base_of(recipe, str(base))) if base else [], values)


def _apply(names: list[str], changes: Mapping[str, Any]) -> list[str]:
    """The dotted names that are given after `changes`. New phases replace all the old ones."""
    for key, value in changes.items():
        for name in _names(str(key), value):
            if name == "train.phases":
                names = [x for x in names if not x.startswith("train.phases.")]
            names.append(name)
    return names


def _names(name: str, value: Any) -> Iterator[str]:
    yield name
    if name == "train.phases" and isinstance(value, list):
        value = dict(enumerate(value))
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _names(f"{name}.{key}", inner)
