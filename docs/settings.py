"""Writes the tables of reference.md from the commands, recipes and config types: `make docs`."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raycap.cli import COMMAND_GROUPS
from raycap.config import ModelConfig, Phase, Section
from raycap.models.vlm.config import VLMConfig
from raycap.recipes import load_config, recipe_names, recipe_summary

PAGE = Path(__file__).with_name("reference.md")
_GENERATED = re.compile(r"(<!--make docs:(.*?)-->\n).*?(<!--end-->)", re.DOTALL)

Row = tuple[str, ...]


def rendered(page: str) -> str:
    """`page` with a fresh table after each marker, which names the table's content."""
    return _GENERATED.sub(lambda found: f"{found[1]}\n{_table(found[2])}\n\n{found[3]}", page)


def _table(content: str) -> str:
    if content == "commands":
        return _markdown(("Command", "Description"), _commands())
    if content == "recipes":
        names = sorted(recipe_names(), key=lambda name: name != "default")
        return _markdown(("Recipe", "Description"), [(f"`{x}`", recipe_summary(x)) for x in names])
    rows = [row for name in content.split(",") for row in _settings(name)]
    return _markdown(("Setting", "Default", "Meaning"), rows)


def _markdown(header: Row, rows: Iterable[Row]) -> str:
    """No pipe stands alone, where it would count towards the manual's limit of words."""
    lines = [f"|{' |'.join(row)}|" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _commands() -> Iterator[Row]:
    for group in COMMAND_GROUPS.values():
        for name, (_, summary) in group.items():
            yield f"`{name}`", summary


def _settings(name: str) -> list[Row]:
    config = load_config("basic")
    if name == "seed":
        return _rows("", config, ["seed"])
    if name == "phase":
        return _rows("", Phase(), Phase.model_fields)
    if name == "model":
        return _rows("model.", config.model, ModelConfig.model_fields)
    families = {"skeleton_key": config.model, "vlm": VLMConfig()}
    if name in families:
        own = [key for key, _ in families[name] if key not in ModelConfig.model_fields]
        return _rows("model.", families[name], own)
    section = getattr(config, name)
    return _rows(f"{name}.", section, type(section).model_fields)


def _rows(prefix: str, section: Section, keys: Iterable[str]) -> list[Row]:
    meanings = _docstrings(type(section))
    return [(f"`{prefix}{key}`", _shown(getattr(section, key)), meanings[key]) for key in keys]


def _docstrings(section: type[Section]) -> dict[str, str]:
    """pydantic can read these too, but would do so at every start of raycap."""
    found = {}
    classes = [base for base in section.__mro__ if issubclass(base, Section)]
    bodies = [ast.parse(inspect.getsource(base)).body[0].body for base in classes]  # type: ignore[attr-defined]
    for pair in itertools.pairwise(itertools.chain(*bodies)):
        match pair:
            case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def _shown(value: Any) -> str:
    """As it would be typed after `--set KEY=`."""
    if isinstance(value, Phase):
        return f"{{name: {value.name}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_shown, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    PAGE.write_text(rendered(PAGE.read_text()))
