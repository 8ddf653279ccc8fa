"""Writes the tables of configuration.md from the config types: `make docs`."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raycap.config import Config, ModelConfig, Phase, Section
from raycap.models.vlm.config import VLMConfig
from raycap.recipes import load_config

PAGE = Path(__file__).with_name("configuration.md")
_TABLE = re.compile(r"(<!-- settings: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def rendered(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = [row for name in found[2].split() for row in _rows(name)]
        head = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
        return "\n".join([found[1], *head, *rows, "", found[3]])

    return _TABLE.sub(table, page)


def _rows(name: str) -> Iterator[str]:
    if name == "vlm":
        own = ((k, x) for k, x in VLMConfig() if k not in ModelConfig.model_fields)
        yield from (f"| `model.{k}` | {_shown(x)} | {_docstrings(VLMConfig)[k]} |" for k, x in own)
        return
    section: Any = (
        load_config().train.phases[0] if name == "phase" else getattr(load_config(), name)
    )
    if not isinstance(section, Section):
        yield f"| `{name}` | {_shown(section)} | {_docstrings(Config)[name]} |"
        return
    prefix, meanings = "" if name == "phase" else f"{name}.", _docstrings(type(section))
    for key, default in section:
        yield f"| `{prefix}{key}` | {_shown(default)} | {meanings[key]} |"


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
    if isinstance(value, list):
        return "one phase" if isinstance(value[0], Phase) else f"[{', '.join(map(_shown, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    PAGE.write_text(rendered(PAGE.read_text()))
