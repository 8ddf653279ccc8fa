"""Named YAML configs, and turning a recipe and `--set` values into a Config."""

import difflib
from collections.abc import Mapping
from importlib import resources
from pathlib import PurePath
from typing import Any

from raycap.config import DEFAULT_FAMILY, Config
from raycap.errors import RaycapError
from raycap.plaintext import decode_and_warn
from raycap.recipes.defaults import DEFAULTS, LATEST, encoder_defaults
from raycap.recipes.values import parse_value, parse_yaml
from raycap.storage import Location

CONFIG_VERSION = 1
Layer = tuple[str, dict[str, Any]]  # Some settings, and where they are from.


def recipe_names() -> list[str]:
    files = (file.name for file in resources.files(__name__).iterdir())
    return sorted(name.removesuffix(".yaml") for name in files if name.endswith(".yaml"))


def run_name(recipe: str) -> str:
    return PurePath(recipe).stem


def load_config(
    recipe: str = "default", overrides: Mapping[str, Any] | None = None, version: int = LATEST
) -> Config:
    """The recipe of that name or in that file, with dotted `overrides` applied.

    An earlier `version` gives the defaults and recipes of an earlier release.
    """
    layers = [*_layers(recipe, version, extending=[]), ("--set", dict(overrides or {}))]
    # A run's config.yaml serves as a recipe. It lacks only settings that did not exist yet.
    stored = [values.pop("format_version", None) for _, values in layers[:-1]]
    if any(stored) or _family(layers) != DEFAULT_FAMILY:
        return _merged(layers)
    layers.insert(0, (recipe, DEFAULTS[version]))
    return _merged([(recipe, encoder_defaults(_merged(layers).encoder, version)), *layers])


def _merged(layers: list[Layer]) -> Config:
    config = Config()
    for source, values in layers:
        config = changed(config, values, source)
    return config


def read_values(recipe: str) -> dict[str, Any]:
    values = parse_yaml(decode_and_warn(_recipe_bytes(recipe), recipe), recipe) or {}
    if not isinstance(values, dict):
        raise RaycapError(f"{recipe}: a recipe is a mapping of settings, such as `seed: 1`.")
    return values


def _layers(recipe: str, version: int, extending: list[str]) -> list[Layer]:
    """The recipe's settings, after those of what it extends."""
    earlier = resources.files(__name__) / "earlier" / f"{recipe}-{version}.yaml"
    was_changed = recipe in recipe_names() and earlier.is_file()
    values = parse_yaml(earlier.read_text("utf-8"), recipe) if was_changed else read_values(recipe)
    if values.get("format_version", CONFIG_VERSION) != CONFIG_VERSION:
        raise RaycapError(f"{recipe}: its format_version is of a later release. Upgrade raycap.")
    if "extends" not in values:
        return [(recipe, values)]
    base = base_of(recipe, str(values.pop("extends")))
    if base in extending:
        raise RaycapError(f"{recipe}: extends {base}, which leads back to it.")
    return [*_layers(base, version, [*extending, base]), (recipe, values)]


def _family(layers: list[Layer]) -> str:
    family: Any = DEFAULT_FAMILY
    for _, values in layers:
        section = values.get("model")
        family = section.get("family", family) if isinstance(section, dict) else family
        family = values.get("model.family", family)
    return str(family)


def base_of(recipe: str, extends: str) -> str:
    if extends in recipe_names():
        return extends
    is_absolute = "://" in extends or extends.startswith(("/", "~"))
    return str(Location.of(extends if is_absolute else Location.of(recipe).parent / extends))


def changed(config: Config, changes: Mapping[str, Any], source: str) -> Config:
    # Without the family's defaults, which another `model.family` would not know.
    values = config.model_dump() | {"model": config.model.model_dump(exclude_defaults=True)}
    # A run that resumes must tell a default that was asked for from one that was left alone.
    values["data"] = config.data.model_dump(exclude_unset=True)
    for key, value in changes.items():
        _assign(values, str(key), value, f"{source} {key}")
    return Config.checked(values, source)


def trial_configs(config: Config) -> list[Config]:
    """One for each trial of the search. Raises if one, or an end of a range, is not valid."""
    for name, choices in config.search.space.items():
        for value in choices.extremes:
            changed(config, {name: value}, "search.space")
    return [changed(config, drawn, "search.space") for drawn in config.trial_settings()]


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise RaycapError(f"--set {assignment}: expected key=value, such as seed=1.")
        overrides[key.strip()] = parse_value(value, f"--set {assignment}")
    return overrides


def _recipe_bytes(recipe: str) -> bytes:
    names = recipe_names()
    if recipe in names:
        return resources.files(__name__).joinpath(f"{recipe}.yaml").read_bytes()
    if (file := Location.of(recipe)).is_file():
        return file.read_bytes()
    nearest = difflib.get_close_matches(recipe, names, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The recipes are: {', '.join(names)}."
    raise RaycapError(f"{recipe}: neither a recipe's name nor a file. {hint}")


def _assign(node: Any, key: str, value: Any, place: str) -> None:
    *parents, last = key.split(".")
    for step in parents:
        index = _index(node, step, place)
        # An unknown name is left for validation, which knows the nearest valid one.
        node = node[index] if isinstance(node, list) else node.setdefault(index, {})
    index = _index(node, last, place)
    is_section = isinstance(node, dict) and isinstance(node.get(index), dict)
    # A section is null when all its lines are commented out.
    if is_section and (value is None or isinstance(value, dict)):
        value = node[index] | (value or {})
    node[index] = value


def _index(node: Any, step: str, place: str) -> Any:
    if isinstance(node, dict):
        return step
    if not isinstance(node, list):
        raise RaycapError(f"{place}: there is no '{step}' inside a plain value.")
    if not step.isdecimal() or int(step) >= len(node):
        raise RaycapError(f"{place}: '{step}' must be a position from 0 to {len(node) - 1}.")
    return int(step)
