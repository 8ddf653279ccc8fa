from collections import Counter

import pytest

from raycap.config import DataConfig
from raycap.data.samples import Entry
from raycap.data.splits import assign_splits
from raycap.errors import RaycapError


def splits(count, stated=lambda i: None, order=1, **config):
    entries = [Entry(i, f"{i}.jpg", ["x"], stated(i), {"set": i // 10}) for i in range(count)]
    assign_splits(entries[::order], DataConfig(**config))
    return [entry.split for entry in entries]


@pytest.mark.parametrize(
    ("count", "config", "expected"),
    [
        (200, {}, (160, 20, 20)),
        (3, {}, (1, 1, 1)),
        (60_000, {}, (50_000, 5000, 5000)),
        (200, {"val": 7, "test": 0.25}, (143, 7, 50)),
    ],
)
def test_counts(count, config, expected):
    found = Counter(splits(count, **config))
    assert (found["train"], found["val"], found["test"]) == expected


def test_splits_ignore_row_order_and_survive_growth():
    assert splits(200) == splits(200, order=-1)
    moved = sum(a != b for a, b in zip(splits(1000), splits(1100), strict=False))
    assert moved < 20


def test_a_group_stays_in_one_split():
    found = splits(300, group="set")
    assert all(len(set(found[i : i + 10])) == 1 for i in range(0, 300, 10))
    assert Counter(found) == {"train": 240, "val": 30, "test": 30}


def test_stated_splits_stay_and_a_missing_one_comes_out_of_train():
    found = splits(120, stated=lambda i: "test" if i < 20 else "train")
    assert found[:20] == ["test"] * 20
    assert Counter(found[20:]) == {"train": 90, "val": 10}


def test_asking_for_too_many_is_refused():
    with pytest.raises(RaycapError, match="none to train on"):
        splits(20, val=10, test=10)
