"""Paths into nested records, such as `annotations.0.result.value.text`.

A step is a key, an index, or the label of some items of a list: a chat's role, a language, or a
Label Studio control. A step that is none of these passes through a list to all its items.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from raycap.data import chats
from raycap.data.cleaning import is_flag

MAX_PATH_STEPS = 8  # How deep raycap looks by itself. A flag may name a longer path.
_LABEL_KEYS = ("from_name", "role", "from", "speaker", "lang", "language", "locale")
_MAX_LITERAL = 1 << 18  # Python's parser takes some hundred bytes for each character.
_INDEX = re.compile(r"-?[0-9]{1,9}")


def steps_of(path: str) -> list[str]:
    """`a[0].b` and `a.0.b` are the same, and so are `a[*].b` and `a.b`."""
    return [step for step in re.split(r"[.\[\]]", path.lower()) if step not in ("", "*", "$")]


def parsed(value: Any) -> Any:
    """Restore records that a table holds as text, or as a list for each of their fields."""
    if isinstance(value, dict):
        return _records(value) or value
    if not isinstance(value, str):
        return value
    if value.startswith(('{"', "{'", "[{")):  # JSON, or Python's, as pandas writes.
        for parse in (json.loads, ast.literal_eval) if len(value) < _MAX_LITERAL else (json.loads,):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RuntimeError, MemoryError):
                found = parse(value)
                return parsed(found) if isinstance(found, dict) else found
    return chats.from_text(value) or value


def _records(lists: dict[str, Any]) -> list[dict[str, Any]]:
    """Hugging Face's datasets stores records so. It matters where one field qualifies another."""
    lengths = {len(one) if isinstance(one, list) else 0 for one in lists.values()}
    if len(lists) < 2 or len(lengths) > 1 or 0 in lengths:
        return []
    records = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return records if chats.is_chat(records) or any(map(is_flag, lists)) else []


def select(value: Any, steps: list[str], skip: Callable[[Any], bool] | None = None) -> list[Any]:
    """The values at a path. With `skip`, not those in records that it rules out, nor prompts."""
    value = parsed(value)
    if value is None:
        return []
    if not steps:
        return [value]
    if isinstance(value, list):
        return _select_items(value, steps, skip)
    if not isinstance(value, dict) or (skip and skip(value)):
        return []
    keys = {str(key).strip().lower(): key for key in value}
    for count in range(1, len(steps) + 1):  # A key may hold dots itself.
        if (key := ".".join(steps[:count])) in keys:
            return select(value[keys[key]], steps[count:], skip)
    return []


def _select_items(
    items: list[Any], steps: list[str], skip: Callable[[Any], bool] | None
) -> list[Any]:
    step, rest = steps[0], steps[1:]
    if _INDEX.fullmatch(step):
        return select(items[int(step)], rest, skip) if -len(items) <= int(step) < len(items) else []
    found = []
    for item in items:
        if not isinstance(item, dict):
            continue
        role = chats.role_of(item)
        if step not in item and step in (_label(item), role):
            found += select(item, rest, skip)
        elif not skip or role in (None, "assistant"):
            found += select(item, steps, skip)
    return found


def leaves(value: Any, path: str, depth: int = MAX_PATH_STEPS) -> Iterator[tuple[str, Any]]:
    """Each path to a plain value, a list of them or a chat, with that value."""
    value = parsed(value)
    if not is_nested(value):
        if value is not None:
            yield path, value
    elif depth and isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{str(key).strip().lower()}", depth - 1)
    elif depth:
        for item in value:
            if isinstance(item, dict):
                label = _label(item)
                item_path = f"{path}.{label}" if label and label not in item else path
                yield from leaves(item, item_path, depth)


def is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value[:5]) and not chats.is_chat(value)
    return isinstance(value, dict)


def _label(item: dict[str, Any]) -> str | None:
    labels = (item.get(key) for key in _LABEL_KEYS)
    return next(
        (one.lower() for one in labels if isinstance(one, str) and one.isidentifier()), None
    )
