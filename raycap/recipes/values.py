"""YAML as people mean it: 010 is ten, `no` may be a column's name, and 1.10 keeps its zero.

A scalar that would not read back as it was typed stays text, for its setting's type to convert.
"""

from typing import Any

import yaml

from raycap.errors import RaycapError

MAX_DEPTH, MAX_VALUES = 32, 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys, which would drop a whole section unseen."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats '{key.value}'")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases can make a few lines stand for billions of values."""
        level, count = [node], 0
        for _ in range(MAX_DEPTH):
            nested = [one for one in level if isinstance(one, yaml.CollectionNode)]
            if (count := count + sum(len(one.value) for one in nested)) > MAX_VALUES:
                raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values")
            if not (level := [inner for one in nested for inner in _inside(one)]):
                return super().construct_document(node)
        raise RecursionError


def _inside(node: yaml.Node) -> list[yaml.Node]:
    pairs = isinstance(node, yaml.MappingNode)
    return [part for pair in node.value for part in pair] if pairs else list(node.value)


def _as_typed(loader: _Loader, node: yaml.ScalarNode) -> Any:
    if node.tag.endswith("timestamp"):
        return node.value
    value, typed = yaml.SafeLoader.yaml_constructors[node.tag](loader, node), node.value.lower()
    unmistakable = typed.lstrip("+-").startswith((".nan", ".inf", "0x"))
    return value if unmistakable or str(value).lower() == typed else node.value


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(_without_tabs(text), _Loader)
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise RaycapError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise RaycapError(f"{source}: is nested over {MAX_DEPTH} deep.") from None


def _without_tabs(text: str) -> str:
    """PyYAML refuses a tab after a colon or at a line's end, which YAML allows."""
    return "\n".join(line.rstrip().replace(":\t", ": ") for line in text.split("\n"))


def parse_value(text: str, source: str) -> Any:
    """The value of a `--set`. Unless in brackets or quotes, it may hold # and the like."""
    text = text.strip()
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, source)
    try:
        return text if "#" in text else parse_yaml(text, source)
    except RaycapError:
        return text
