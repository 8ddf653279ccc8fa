"""Find the column that states a table's splits: by its values, whatever it is called."""

import re
from collections import Counter
from dataclasses import dataclass, field

from raycap.data import nested
from raycap.data.image_names import is_image_name
from raycap.data.readers.cells import Cells
from raycap.data.readers.rows import Row, Rows
from raycap.data.readers.table import UnclearColumns
from raycap.data.readers.values import column_key, sample_cells
from raycap.data.samples import (
    is_split_field,
    parse_split,
    split_field,
    split_from_folder,
    stated_split,
)

_MAX_VALUES = 8  # A column with more holds ids or labels, such as train_0001.
_YES, _NO = {"true", "yes", "1", "1.0"}, {"false", "no", "0", "0.0"}


@dataclass(frozen=True)
class SplitColumn:
    name: str = "split"
    marks: dict[str, str] = field(default_factory=dict)  # Or columns such as is_test, by split.

    def take(self, cells: Cells) -> str | None:
        for split, name in self.marks.items():
            if str(cells.first(name)).strip().lower() in _YES:
                return split
        return split_field(cells.first(self.name))


def find_split_column(rows: Rows, taken: set[str], warnings: list[str]) -> SplitColumn:
    """Among the columns that are not `taken`. One that was inferred is told of in `warnings`."""
    found = _find(rows, taken)
    name = next(iter(found.marks.values()), found.name)
    if name not in ("split", rows.options.split_column):
        warnings.append(f"The splits come from '{name}'. --split-column '' ignores that column.")
    return found


def _find(rows: Rows, taken: set[str]) -> SplitColumn:
    """A table may be sorted, so a candidate's values are counted in all its rows."""
    sample = rows.sample()
    top, paths = sample_cells(sample, rows.header)
    is_filled = any(top.get("split", ()))
    if rows.options.split_column is not None or is_filled or not rows.options.is_strict:
        return SplitColumn(rows.options.split_column or "split")
    names = [
        name
        for name, values in (paths | top).items()
        if name not in taken and len(set(map(str, values))) <= _MAX_VALUES
        if any(map(_split_of, values)) or not values or _marked_split(name)
    ]
    counts = _count_values(rows, sample, names) if names else {}
    found = [name for name in counts if _holds_splits(rows, name, counts[name])]
    if not found:
        marks = {_marked_split(name): name for name in counts if _marks_some(counts[name])}
        return SplitColumn(marks={one: marks[one] for one in ("test", "val") if one in marks})
    if "split" not in found and found[1:] and _differ(rows, found):
        raise UnclearColumns(
            f"{rows.file}: '{found[0]}' and '{found[1]}' could both hold the splits. Choose with "
            "--split-column."
        )
    return SplitColumn("split" if "split" in found else found[0])


def _count_values(rows: Rows, sample: list[Row], names: list[str]) -> dict[str, Counter[str]]:
    """Without the columns that have too many."""
    roots = {root for name in names for root in (name, *nested.steps_of(name)[:1])}
    needed = [name for row in sample[:1] for name in row if column_key(name) in roots]
    counts, cells = {name: Counter[str]() for name in names}, Cells()
    for _, row in rows.read(needed):
        cells.start(row if isinstance(row, dict) else {})
        for name in list(counts):
            counts[name].update(str(cell)[:100] for cell in cells.take((name,))[:1] if cell != "")
            if len(counts[name]) > _MAX_VALUES:
                del counts[name]
        if not counts:
            break
    return counts


def _differ(rows: Rows, names: list[str]) -> bool:
    cells = Cells()
    for _, row in rows:
        cells.start(row if isinstance(row, dict) else {})
        if len({_split_of(cells.first(name)) for name in names}) > 1:
            return True
    return False


def _split_of(value: object) -> str | None:
    return stated_split(value) if isinstance(value, str) and not is_image_name(value) else None


def _holds_splits(rows: Rows, name: str, counts: Counter[str]) -> bool:
    if not is_split_field(name) and all(map(_is_everyday_word, filter(_split_of, counts))):
        return False
    splits = set(map(_split_of, counts))
    others = [value for value in counts if not _split_of(value)]
    stated = sum(count for value, count in counts.items() if parse_split(value))
    if others and (len(splits) > 2 or 2 * stated > counts.total()):
        raise UnclearColumns(
            f"{rows.file}: '{name}' looks like splits, but also holds {others[0]!r}. If it holds "
            f"the splits, add --split-column {name}. If not, add --split-column ''."
        )
    # One of a table's parts may be all test. But val2014 in every row is only where they are from.
    return not others and (len(splits) > 1 or (stated > 0 and splits != {"train"}))


def _is_everyday_word(value: str) -> bool:
    """Such as a check's "valid" or a scene's "train station", unlike "test set"."""
    return value.lower() == "valid" or (" " in value and not split_from_folder(value))


def _marked_split(name: str) -> str | None:
    return parse_split(re.sub(r"^(is|in|for)[_ ]?|[_ ]?(set|image)$", "", name))


def _marks_some(counts: Counter[str]) -> bool:
    """Whether a column says yes or no, and mostly no: `is_valid` may also mean usable."""
    yes, no = (sum(n for x, n in counts.items() if x.strip().lower() in one) for one in (_YES, _NO))
    return 0 < yes <= no and yes + no == counts.total()
