"""JSON documents whose rows lie under keys, and tables whose columns a person tells at a glance."""

import json

import pytest

from raycap.errors import RaycapError
from tests.data.test_nested import EXPECTED, PHOTOS, TEXTS, by_file
from tests.data.test_tables import as_csv, read, splits

ROWS = [{"image": name, "caption": text} for name, text in TEXTS.items()]
BY_ID = {name.removesuffix(".jpg"): text for name, text in TEXTS.items()}
INFO = {"info": {"description": "Birds and kites"}, "licenses": [{"id": 1, "name": "Open to all"}]}
IMAGES = [{"id": n, "file_name": name, "height": 9} for n, name in enumerate(TEXTS)]


def annotations(field="caption", **more):
    return [{"id": 9, "image_id": n, field: text} | more for n, text in enumerate(TEXTS.values())]


DOCUMENTS = {
    "data beside other lists": INFO | {"version": 2, "tags": ["a b", "c"], "data": ROWS},
    "a key with a digit": {"v1": ROWS},
    "two levels down": {"result": {"count": 2, "items": ROWS}, "error": None},
    "annotations that name images": {"annotations": ROWS},
    "images that hold captions": INFO | {"images": ROWS},
    "images with plain sentences": {
        "images": [{"file_name": name, "sentences": [text]} for name, text in TEXTS.items()]
    },
    "ids": BY_ID,
    "ids and lists": {key: [text] for key, text in BY_ID.items()},
    "ids and records": {key: {"tags": "a, b", "caption": text} for key, text in BY_ID.items()},
    "ids and lists of records": {key: [{"caption": text, "id": 1}] for key, text in BY_ID.items()},
    "names and lists of records": {n: [{"description": text}] for n, text in TEXTS.items()},
    "names under a key": INFO | {"captions": TEXTS},
    "ids under a key": {"meta": {"by": "Some Body", "for": "a trial"}, "captions": BY_ID},
    "row numbers": {str(n): row for n, row in enumerate(ROWS)},
    "pandas columns": {k: {str(n): row[k] for n, row in enumerate(ROWS)} for k in ROWS[0]},
    "parallel lists": {"images": list(TEXTS), "captions": list(TEXTS.values())},
    "pandas split": {"columns": ["image", "text"], "index": [0, 1], "data": list(TEXTS.items())},
    "pairs": list(TEXTS.items()),
    "COCO with another field": INFO | {"images": IMAGES, "annotations": annotations("sentence")},
    "COCO with other names": {
        "images": [{"id": n, "img": name} for n, name in enumerate(TEXTS)],
        "annotations": annotations(tokens="x y z"),
    },
    "COCO with another list": {"images": IMAGES, "captions": annotations()},
    "COCO under a key": {"dataset": {"images": IMAGES, "annotations": annotations()}},
    "COCO with flags": {
        "images": IMAGES,
        "annotations": annotations(is_rejected=False)
        + [row | {"caption": "Junk"} for row in annotations(rejected=1)],
    },
    "Karpathy with flags": {
        "images": [
            {"filename": name, "sentences": [{"raw": text}, {"raw": "Junk", "deleted": True}]}
            for name, text in TEXTS.items()
        ]
    },
    "kept and rejected": {"kept": ROWS, "rejected": [row | {"caption": "Junk"} for row in ROWS]},
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", DOCUMENTS)
def test_rows_are_found(tmp_path, shape, indent):
    other = {"settings.json": json.dumps({"model": "a big one", "note": "do not touch"})}
    table = read(
        tmp_path, PHOTOS | other | {"a/b.json": json.dumps(DOCUMENTS[shape], indent=indent)}
    )
    assert (by_file(table), table.problems) == (EXPECTED, [])


@pytest.mark.parametrize(
    "part",
    [
        lambda name, text: [{"id": "x", "image_path": [name], "report": text}],
        lambda name, text: {name: [text]},
        lambda name, text: {name[:-4]: {"caption": text}},
        lambda name, text: {
            "images": [{"id": 0, "file_name": name}],
            "annotations": [{"image_id": 0, "caption": text}],
        },
    ],
)
def test_rows_under_each_splits_name(tmp_path, part):
    first, second = (part(*pair) for pair in TEXTS.items())
    content = INFO | {"Train": first, "validation": second, "extra": first}
    with pytest.raises(RaycapError, match=r"'extra' holds captions.*--caption-column Train --cap"):
        read(tmp_path, PHOTOS | {"c.json": json.dumps(content)})
    named = read(tmp_path, {}, caption_column=["Train", "validation"])
    del content["extra"]
    for table in (named, read(tmp_path, {"c.json": json.dumps(content)})):
        assert by_file(table) == EXPECTED and list(splits(table).values()) == ["train", "val"]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("parts", "flag"),
    [
        ({"long": ROWS, "short": [row | {"caption": "Not this"} for row in ROWS]}, "long"),
        ({"long": ROWS, "short": [row | {"caption": "Not this"} for row in ROWS]}, "long.caption"),
        ({"en": TEXTS, "de": dict.fromkeys(TEXTS, "Nicht dies")}, "en"),
    ],
)
def test_two_parts_need_a_flag(tmp_path, parts, flag, indent):
    files = PHOTOS | {"c.json": json.dumps(parts, indent=indent)}
    with pytest.raises(RaycapError, match=r"could both hold the captions. Choose with --caption-c"):
        read(tmp_path, files)
    assert by_file(read(tmp_path, files, caption_column=[flag])) == EXPECTED


@pytest.mark.parametrize("flag", ["english", "annotations.english"])
def test_a_flag_chooses_another_field_of_coco(tmp_path, flag):
    rows = [row | {"caption": "Nicht dies"} for row in annotations("english")]
    files = PHOTOS | {"c.json": json.dumps({"images": IMAGES, "annotations": rows})}
    table = read(tmp_path, files, caption_column=[flag])
    assert by_file(table) == EXPECTED
    assert [record.entry.image_id for record in table.records.values()] == [0, 1]


@pytest.mark.parametrize(
    "others",
    [
        {"Keywords": "bird, still water, pond", "Category": "1", "Releases": ""},
        {"Stichwörter": "bird, still water, pond", "Copyright": "Some Body"},
        {"Terms": "All rights reserved"},
    ],
)
@pytest.mark.parametrize("texts", [list(TEXTS.values()), ["Heron", "Kites"]])
def test_a_title_is_the_caption_beside_keywords(tmp_path, others, texts):
    rows = [(name, *others.values(), text) for name, text in zip(TEXTS, texts, strict=True)]
    content = as_csv([("filepath", *others, "Title"), *rows], delimiter="\t")
    table = read(tmp_path, PHOTOS | {"c.tsv": content})
    assert list(by_file(table).values()) == [[text] for text in texts]


def test_a_column_of_masks_is_not_the_images(tmp_path):
    rows = [(f"m/{name}", name, text) for name, text in TEXTS.items()]
    files = PHOTOS | {"c.csv": as_csv([("mask", "frame", "caption"), *rows])}
    assert by_file(read(tmp_path, files)) == EXPECTED


def test_two_columns_of_images_need_a_flag_unless_they_are_the_same(tmp_path):
    def table(folder):
        rows = [(f"{folder}{name}", f"pics/{name}", text) for name, text in TEXTS.items()]
        return {"c.csv": as_csv([("source", "target", "caption"), *rows])}

    assert by_file(read(tmp_path, PHOTOS | table(""))) == EXPECTED
    with pytest.raises(RaycapError, match="'source' and 'target' could both name the images"):
        read(tmp_path, table("edges/"))


def test_one_text_for_all_images_stays_their_caption(tmp_path):
    rows = [(name, "a photo of my dog", text) for name, text in TEXTS.items()]
    table = read(tmp_path, PHOTOS | {"c.csv": as_csv([("image", "text", "remark"), *rows])})
    assert list(by_file(table).values()) == [["a photo of my dog"]] * 2


def test_an_unclear_column_is_the_first_thing_said(tmp_path):
    rows = [(name, text, text[::-1]) for name, text in TEXTS.items()]
    with pytest.raises(RaycapError, match=r"^\S+c\.csv: 'one' and 'two' could both hold"):
        read(tmp_path, PHOTOS | {"c.csv": as_csv([("image", "one", "two"), *rows])})
