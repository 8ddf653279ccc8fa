"""Named YAML configs, and turning a recipe and `--set` values into a Config."""

import copy
import difflib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import PurePath
from typing import Any, NamedTuple

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.migrations import migrate
from raycap.plaintext import decode_text
from raycap.recipes.values import parse_value, parse_yaml
from raycap.storage import Location


class Layer(NamedTuple):
    """Some settings, by nested or dotted names. A later layer overrides an earlier one."""

    source: str  # A recipe's name or file, or `--set`.
    values: dict[str, Any]
    is_whole: bool = False  # A run's config.yaml has every setting, chosen or not.

    @property
    def is_built_in(self) -> bool:
        return self.source in recipe_names()


def recipe_names() -> list[str]:
    files = (file.name for file in resources.files(__name__).iterdir())
    return sorted(name.removesuffix(".yaml") for name in files if name.endswith(".yaml"))


def recipe_summary(name: str) -> str:
    """The first line of a built-in recipe, which is a comment that says what it is for."""
    return _recipe_bytes(name).decode().partition("\n")[0].removeprefix("# ")


def run_name(recipe: str) -> str:
    return PurePath(recipe).stem


def load_config(recipe: str = "default", overrides: Mapping[str, Any] | None = None) -> Config:
    """The recipe of that name or in that file, with dotted `overrides` applied."""
    return from_layers(read_layers(recipe, overrides))


def read_layers(recipe: str, overrides: Mapping[str, Any] | None = None) -> list[Layer]:
    """The recipes that `recipe` extends, from the first on, then itself, then the overrides."""
    layers = [Layer("--set", dict(overrides or {}))]
    while True:
        values = _read_recipe(recipe)
        is_whole = "format_version" in values and "extends" not in values
        if is_whole:
            values = migrate("config.yaml", values, recipe)
        layers.insert(0, Layer(recipe, values, is_whole))
        if "extends" not in values:
            return layers
        base = _base_of(recipe, str(values.pop("extends")))
        if any(layer.source == base for layer in layers):
            raise RaycapError(f"{recipe}: extends {base}, which leads back to it.")
        recipe = base


def from_layers(layers: list[Layer]) -> Config:
    """Beneath the layers lie the defaults of the family that they choose."""
    family = _merged(layers).model
    return _merged([Layer(family.family, family.other_defaults), *layers])


def _merged(layers: list[Layer]) -> Config:
    """Checked after each layer, so that an error names the layer that caused it."""
    config = Config()
    for layer in layers:
        config = changed(config, layer.values, layer.source)
    return config


def changed(config: Config, changes: Mapping[str, Any], source: str) -> Config:
    return assigned(config, changes.items(), source)


def assigned(config: Config, changes: Iterable[tuple[str, Any]], source: str) -> Config:
    """`config` after each change in turn. Errors name `source`."""
    values = config.model_dump()
    # Another `model.family` would not know this one's defaults, and another encoder has its own.
    values["model"] = config.model.model_dump(exclude_defaults=True)
    values["encoder"] = config.encoder.model_dump(exclude_unset=True)
    for key, value in changes:
        _assign(values, str(key), copy.deepcopy(value), f"{source} {key}")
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


def _read_recipe(recipe: str) -> dict[str, Any]:
    values = parse_yaml(decode_text(_recipe_bytes(recipe), recipe), recipe) or {}
    if not isinstance(values, dict):
        raise RaycapError(f"{recipe}: a recipe is a mapping of settings, such as `seed: 1`.")
    return values


def _recipe_bytes(recipe: str) -> bytes:
    names = recipe_names()
    if recipe in names:
        return resources.files(__name__).joinpath(f"{recipe}.yaml").read_bytes()
    if (file := Location.of(recipe)).is_file():
        return file.read_bytes()
    nearest = difflib.get_close_matches(recipe, names, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The recipes are: {', '.join(names)}."
    raise RaycapError(f"{recipe}: neither a recipe's name nor a file. {hint}")


def _base_of(recipe: str, extends: str) -> str:
    if extends in recipe_names():
        return extends
    is_absolute = "://" in extends or extends.startswith(("/", "~"))
    return str(Location.of(extends if is_absolute else Location.of(recipe).parent / extends))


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
