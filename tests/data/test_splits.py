from collections import Counter

import pytest

from raycap.config import DataConfig
from raycap.data.samples import DRAFT, Entry
from raycap.data.splits import LEFT_OUT, assign_splits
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


def with_copies(stated, groups, **config):
    entries = [Entry(i, f"{i}.jpg", ["x"], x, {"set": i // 10}) for i, x in enumerate(stated)]
    assign_splits(entries, DataConfig(**config), [[entries[i] for i in x] for x in groups])
    return [entry.split for entry in entries]


def test_copies_share_a_split_and_are_held_out_as_often_as_other_images():
    found = with_copies([None] * 6000, [(n, n + 1, n + 2) for n in range(0, 3000, 3)])
    assert found[0:3000:3] == found[1:3000:3] == found[2:3000:3]
    assert all(240 < Counter(found[:3000])[split] < 360 for split in ("val", "test"))


def test_a_copy_joins_the_groups_of_both_its_images():
    found = with_copies([None] * 600, [(n, n + 10) for n in range(0, 600, 20)], group="set")
    assert all(len(set(found[n : n + 20])) == 1 for n in range(0, 600, 20))
    assert len(set(found)) == 3


def test_copies_of_stated_held_out_images_and_drafts_of_captioned_ones_are_left_out():
    stated = ["test", "train", "val", None, DRAFT, "train", DRAFT, DRAFT, DRAFT, "train", "train"]
    found = with_copies(stated, [(0, 1), (2, 3, 4), (5, 6), (7, 8), (9, 10)])
    assert found[:7] == ["test", LEFT_OUT, "val", LEFT_OUT, LEFT_OUT, "train", LEFT_OUT]
    assert found[7:] == [DRAFT, DRAFT, "train", "train"]


def test_a_picture_with_very_many_copies_fills_no_held_out_split():
    for first in range(0, 100, 5):
        found = with_copies([None] * 200, [range(first, first + 100)])
        assert set(found[first : first + 100]) == {"train"}
        assert Counter(found) == {"train": 180, "val": 10, "test": 10}


def test_a_picture_that_is_tested_on_is_not_validated_on():
    stated = ["test", "val", "val", *["train"] * 10]
    assert with_copies(stated, [(0, 1)]) == ["test", LEFT_OUT, *stated[2:]]
    found = with_copies(stated, [(0, 1, 2)])
    assert found[:3] == ["test", LEFT_OUT, LEFT_OUT]
    assert Counter(found[3:]) == {"train": 9, "val": 1}


def test_too_few_images_to_hold_out_are_explained_by_the_copies():
    with pytest.raises(RaycapError, match=r"of 3 images.*Another 17 images are copies"):
        with_copies([None] * 20, [range(17)], val=2, test=2)
