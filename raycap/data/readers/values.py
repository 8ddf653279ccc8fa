"""A sample of a table's cells, and what kind of thing a cell holds: a name, an id, prose."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from raycap.data import chats, nested
from raycap.data.image_names import is_image_name
from raycap.data.readers.rows import Row

Samples = dict[str, list[Any]]  # The values of each column, in the rows that have one.
_MAX_PATHS = 1000
_WRAPPERS = ("raw", "caption", "text")
_UNSPACED = r"[\u0e00-\u9fff]{3}"  # Of a script that has no spaces.
_PROSE = re.compile(rf"[^\W\d]\W* \W*[^\W\d]|{_UNSPACED}")


def column_key(name: str) -> str:
    return name.strip().lower()


def sample_cells(rows: list[Row], names: Iterable[str] = ()) -> tuple[Samples, Samples]:
    """The table's top-level columns, and the paths into the records that they hold."""
    top: Samples = {column_key(name): [] for name in names}
    inner: Samples = {}
    for row in rows:
        found: Row = {}
        for name, cell in row.items():
            value = nested.parsed(cell)
            column = top.setdefault(column_key(name), [])
            if value is not None:
                column.append(value)
            for path, leaf in (
                nested.leaves(value, column_key(name)) if nested.is_nested(value) else ()
            ):
                found.setdefault(path, leaf)
        for path, leaf in found.items():
            if path in inner or len(inner) < _MAX_PATHS:
                inner.setdefault(path, []).append(leaf)
    return top, inner


def mostly(values: list[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(map(bool, map(test, values))) > len(values)


def unwrap(value: Any) -> Any:
    """Karpathy's sentences, and tables made from them, wrap each text in an object."""
    if not isinstance(value, dict):
        return value
    fields = [value.get(name) for name in _WRAPPERS]
    return next(filter(None, fields), "" if "" in fields else value)


def first_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def is_text(value: Any) -> bool:
    return isinstance(unwrap(first_item(value)), str) or has_answer(value)


def may_be_text(values: list[Any]) -> bool:
    return not values or any(map(is_text, values))


def is_name(value: Any) -> bool:
    """Whether a cell could name an image, if only by an id."""
    name = first_item(value)
    return type(name.get("path") if isinstance(name, dict) else name) in (str, int, float)


def names_image(value: Any) -> bool:
    if chats.is_chat(value):
        return bool(chats.images_in(value))
    return is_image_name(first_item(value))


def are_chats(values: list[Any]) -> bool:
    return mostly(values, chats.is_chat)


def has_answer(value: Any) -> bool:
    return chats.is_chat(value) and bool(chats.answers(value)[0])


def is_prose(value: Any) -> bool:
    text = first_item(value)
    return isinstance(text, str) and not is_image_name(text) and bool(_PROSE.search(text[:200]))


def is_sentence(value: Any) -> bool:
    """Three words that are not all capitalised, as a name's are."""
    text = str(first_item(value))[:200]
    return (len(text.split()) > 2 and not text.istitle()) or bool(re.search(_UNSPACED, text))


def is_id(value: Any) -> bool:
    is_plain = isinstance(value, str | int)
    return is_plain and bool(re.fullmatch(r"[\w.#/\\%@+=~-]+", str(value).strip()))


def is_number(value: Any) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+", str(value).strip()))


def counts_rows(values: list[Any]) -> bool:
    numbers = [str(value).strip() for value in values]
    return any(numbers == [str(start + n) for n in range(len(values))] for start in (0, 1))


def is_prompt(value: Any) -> bool:
    return isinstance(text := first_item(value), str) and chats.is_prompt(text)


def is_keywords(value: Any) -> bool:
    items = re.split("[,;]", value) if isinstance(value, str) else value
    if not isinstance(items, list) or len(items) < 3:
        return False
    return sum(len(str(item).split()) for item in items) <= 2 * len(items)


def is_constant(values: list[Any]) -> bool:
    """Whether the rows repeat a few values, as they do a prompt or a licence."""
    return len(values) > 1 and len(set(map(str, values))) <= max(len(values) // 20, 1)
