"""What a person would be sure of in a table is read. The rest stops, and names its flag."""

import json

import pytest

from raycap.data.readers import open_captions
from raycap.errors import RaycapError
from tests.data.test_tables import as_csv, as_parquet, captions, read, splits
from tests.datasets import write_files

PHOTOS = dict.fromkeys(["1.jpg", "2.jpg", "3.jpg"])


def split_values(folder, name, content):
    return list(splits(open_captions(str(write_files(folder, {name: content}) / name))).values())


@pytest.mark.parametrize("form", ["csv", "jsonl", "nested", "parquet", "coco"])
def test_a_sorted_column_of_splits_is_known_by_its_values(tmp_path, form):
    values = ["train"] * 250 + ["Validation", "qual_test"]
    rows = [
        {"file_name": f"{n}.jpg", "caption": "words", "Teil": value, "uid": f"train_{n}"}
        for n, value in enumerate(values)
    ]
    notes = [{"image_id": n, "caption": "words"} for n in range(len(rows))]
    content = {
        "csv": as_csv([rows[0], *(row.values() for row in rows)]),
        "jsonl": "\n".join(map(json.dumps, rows)),
        "nested": json.dumps([row | {"Teil": {"v1": row["Teil"]}} for row in rows]),
        "parquet": as_parquet(rows),
        "coco": json.dumps(
            {"images": [row | {"id": n} for n, row in enumerate(rows)], "annotations": notes}
        ),
    }[form]
    assert split_values(tmp_path, "c", content) == ["train"] * 250 + ["val", "test"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["", "", "test"], [None, None, "test"]),
        (["test"] * 3, ["test"] * 3),
        (["train", "bus", "car"], [None] * 3),
        (["val2014"] * 3, [None] * 3),
    ],
)
def test_which_values_are_splits(tmp_path, values, expected):
    rows = [(name, "words", value) for name, value in zip(PHOTOS, values, strict=True)]
    assert split_values(tmp_path, "c.csv", as_csv([("image", "text", "kind"), *rows])) == expected


@pytest.mark.parametrize(
    ("names", "cells", "expected"),
    [
        ("train,test,val", ["TRUE,FALSE,FALSE", "no,yes,no", "0,0,1"], [None, "test", "val"]),
        ("is_valid", ["False", "False", "True"], [None, None, "val"]),
        ("is_valid", ["True", "True", "False"], [None] * 3),
        ("bus,train", ["1,0", "0,1", "1,0"], [None] * 3),
    ],
)
def test_columns_that_mark_held_out_rows(tmp_path, names, cells, expected):
    rows = "".join(f"\n{name},words,{cell}" for name, cell in zip(PHOTOS, cells, strict=True))
    assert split_values(tmp_path, "c.csv", f"image,text,{names}{rows}") == expected


def test_the_second_column_of_a_token_file_need_not_be_its_captions(tmp_path):
    table = read(tmp_path, PHOTOS | {"c.txt": "1.jpg#0\ten\tA dog runs.\n2.jpg#0\ten\tA cat sits."})
    assert captions(table) == {"1.jpg": ["A dog runs."], "2.jpg": ["A cat sits."]}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("train,test\n2.jpg,x,test,train", "'a' and 'b' could both hold the splits"),
        ("train,\n2.jpg,x,train,\n3.jpg,x,other,", "'a' looks like splits, but also holds 'other'"),
    ],
)
def test_doubtful_splits_need_the_flag(tmp_path, rows, cause):
    with pytest.raises(RaycapError, match=f"{cause}.*--split-column"):
        read(tmp_path, PHOTOS | {"c.csv": f"image,text,a,b\n1.jpg,x,{rows}"})
    assert set(splits(read(tmp_path, {}, split_column="")).values()) == {None}


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("fotograf", ["Ada Ann Byron", "Alan Turing"]),
        ("breed", ["golden retriever", "border collie"]),
        ("notes", ["too dark to use", "ask her for a release"]),
    ],
)
def test_the_only_prose_is_no_caption_unless_it_reads_as_one(tmp_path, name, texts):
    files = PHOTOS | {"c.csv": as_csv([("image", name), *zip(PHOTOS, texts, strict=False)])}
    with pytest.raises(RaycapError, match=f"no column clearly holds.*--caption-column.*'{name}'"):
        read(tmp_path, files)
    assert captions(read(tmp_path, files, caption_column=[name]))["1.jpg"] == texts[:1]


def test_numbered_captions_join_the_first(tmp_path):
    table = read(tmp_path, PHOTOS | {"c.csv": "image,caption,caption_2,comment1\n1.jpg,x,y,z"})
    assert captions(table) == {"1.jpg": ["x", "y"]}


def test_a_null_caption_is_named_and_not_replaced_by_another_column(tmp_path):
    rows = [{"image": "1.jpg", "caption": "a sign", "text": "STOP"}]
    rows += [{"image": "2.jpg", "caption": None, "text": "EXIT"}]
    table = read(tmp_path, PHOTOS | {"c.json": json.dumps(rows)})
    assert captions(table) == {"1.jpg": ["a sign"]}
    assert table.problems[0].cause == "its 'caption' is missing or empty"


def test_stray_quotes_among_ids_that_are_words_merge_no_rows(tmp_path):
    text = 'name,caption\nsign,"Open now\ndog,a dog\npizza,a pizza of 12"'
    table = open_captions(str(write_files(tmp_path, {"c.csv": text}) / "c.csv"))
    assert list(table.records) == ["sign", "dog", "pizza"]


def test_a_quote_that_may_merge_rows_needs_the_flag(tmp_path):
    files = PHOTOS | {"c.csv": 'image,caption\n1.jpg,"Open\n2.jpg, a pizza of 12"'}
    with pytest.raises(RaycapError, match=r"c\.csv:2: a quote runs over.*--format csv"):
        read(tmp_path, files)
    assert list(read(tmp_path, files, format="csv").records) == ["1.jpg"]


def test_a_row_number_of_pandas_is_not_its_image(tmp_path):
    rows = {str(n): {"image_id": 3 - n, "caption": f"photo {3 - n}"} for n in range(3)}
    table = read(tmp_path, PHOTOS | {"c.json": json.dumps(rows)})
    assert captions(table) == {f"{n}.jpg": [f"photo {n}"] for n in (1, 2, 3)}
