"""Find the column that states a table's splits: by its values, whatever it is called."""

from collections import Counter

from raycap.data import nested
from raycap.data.image_names import is_image_name
from raycap.data.readers.cells import Cells
from raycap.data.readers.rows import Rows
from raycap.data.readers.table import UnclearColumns
from raycap.data.readers.values import column_key, sample_cells
from raycap.data.samples import parse_split, stated_split

_MAX_NAMES = 8  # A column with more values holds ids or labels, such as train_0001.
_NONE = "If it holds no splits, add --split-column ''."


def find_split_column(rows: Rows, taken: set[str]) -> str:
    """A table may be sorted, so a candidate's values are counted in all its rows."""
    sample = rows.sample()
    top, paths = sample_cells(sample, rows.header)
    if rows.options.split_column is not None or top.get("split") or not rows.options.is_strict:
        return rows.options.split_column or "split"
    candidates = [
        name
        for name, values in (paths | top).items()
        if name not in taken and len(set(map(str, values))) <= _MAX_NAMES
        if any(map(_split_of, values)) or not values
    ]
    roots = {root for name in candidates for root in (name, *nested.steps_of(name)[:1])}
    names = [name for row in sample[:1] for name in row if column_key(name) in roots]
    counts = {name: Counter[str]() for name in candidates}
    differ = Counter[tuple[str, str]]()
    cells = Cells()
    for _, row in rows.read(names) if candidates else ():
        if isinstance(row, dict):
            cells.start(row)
            values = {name: str(x)[:100] for name in counts for x in cells.take((name,))[:1] if x}
            for name, value in values.items():
                if len(counts[name]) <= _MAX_NAMES:
                    counts[name][value] += 1
                differ.update((name, x) for x in values if _split_of(values[x]) != _split_of(value))
    found = [name for name in counts if _holds_splits(rows, name, counts[name])]
    if "split" in found or not found:
        return "split"
    if rivals := [name for name in found if differ[found[0], name]]:
        raise UnclearColumns(
            f"{rows.file}: '{found[0]}' and '{rivals[0]}' could both hold the splits. Choose with "
            "--split-column."
        )
    return found[0]


def _split_of(value: object) -> str | None:
    return stated_split(value) if isinstance(value, str) and not is_image_name(value) else None


def _holds_splits(rows: Rows, name: str, counts: Counter[str]) -> bool:
    if len(counts) > _MAX_NAMES:
        return False
    splits = set(map(_split_of, counts))
    others = [value for value in counts if not _split_of(value)]
    stated = sum(count for value, count in counts.items() if parse_split(value))
    if others and (len(splits) > 2 or 2 * stated > counts.total()):
        raise UnclearColumns(
            f"{rows.file}: '{name}' looks like splits, but also holds {others[0]!r}. If it holds "
            f"the splits, add --split-column {name}. {_NONE}"
        )
    # One of a table's parts may be all test. But val2014 in every row is only where they are from.
    return not others and (len(splits) > 1 or (stated > 0 and splits != {"train"}))
