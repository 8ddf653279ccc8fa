import json

import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.errors import RaycapError
from tests.datasets import plain_samples, write_images, write_table, write_tar


def entries(place, **config):
    table = open_source(str(place), DataConfig(**config))
    rows = [record.entry for record in table.records.values()]
    return [(e.image_id, e.captions, e.split) for e in rows], table


def test_flickr8k_folder(tmp_path):
    write_images(tmp_path / "Flicker8k_Dataset", ["a.jpg", "b.jpg", "unlisted.jpg"])
    lines = ["a.jpg#0\tA dog .", "b.jpg#0\tA #1 cat", "a.jpg#1\tA pup", "gone.jpg#0\tLost", "junk"]
    text = "\r\n".join([*lines, "unlisted.jpg#0\tExtra"])
    (tmp_path / "Flickr8k.token.txt").write_text(text, encoding="utf-8-sig")
    (tmp_path / "Flickr8k.lemma.token.txt").write_text("a.jpg#0\tlemma")
    (tmp_path / "Flickr_8k.trainImages.txt").write_text("a.jpg\n")
    (tmp_path / "Flickr_8k.devImages.txt").write_text("b.jpg\n")
    found, table = entries(tmp_path)
    assert found == [("a.jpg", ["A dog .", "A pup"], "train"), ("b.jpg", ["A #1 cat"], "val")]
    assert sorted(problem.where[-2:] for problem in table.problems) == [":4", ":5"]
    assert "unlisted.jpg" in table.warnings[0]


def test_coco_json_with_images_elsewhere(tmp_path):
    write_images(tmp_path / "photos", ["a.jpg", "b.jpg", "c.jpg"])
    images = [{"id": i, "file_name": f"{name}.jpg"} for i, name in enumerate("abc")]
    notes = [(0, "one"), (1, "two"), (0, "three"), (9, "stray"), (1, None), (1, "...")]
    content = {"images": images, "annotations": [{"image_id": i, "caption": c} for i, c in notes]}
    file = tmp_path / "notes" / "captions.json"
    file.parent.mkdir()
    file.write_text(json.dumps(content, indent=1))
    with pytest.raises(RaycapError, match=r"none of its images was found.*--images"):
        entries(file)
    found, table = entries(file, images=str(tmp_path / "photos"))
    assert found == [(0, ["one", "three"], None), (1, ["two"], None)]
    places = [problem.where.split(": ")[1] for problem in table.problems]
    assert places == ["annotations[3]", "annotations[4]", "annotations[5]", "image 2"]
    assert entries(tmp_path)[0] == found


def test_karpathy_json(tmp_path):
    write_images(tmp_path, ["val2014/a.jpg", "val2014/b.jpg"])
    images = [
        {"filename": "a.jpg", "cocoid": 7, "split": "restval", "sentences": [{"raw": "A dog."}]},
        {"filename": "b.jpg", "imgid": 1, "split": "test", "sentences": [{"tokens": ["a", "cat"]}]},
    ]
    content = {"images": [image | {"filepath": "val2014"} for image in images]}
    (tmp_path / "dataset_coco.json").write_text(json.dumps(content))
    assert entries(tmp_path)[0] == [(7, ["A dog."], "train"), (1, ["a cat"], "test")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines(tmp_path, encoding):
    write_images(tmp_path, ["sub/é a.png", "b.png"])
    rows = [
        {"file_name": "sub\\é a.png", "text": "café\u2028table", "split": "Test"},
        {"image": "b.png", "captions": ["x", "y"], "image_id": 5},
        {"file_name": "sub/é a.png", "caption": "again"},
        {"file_name": "sub/é a.png", "caption": "leak", "split": "train"},
        {"file_name": "b.png", "caption": "typo", "split": "tset"},
    ]
    text = "\n\n".join([*(json.dumps(row, ensure_ascii=False) for row in rows), "{cut"])
    (tmp_path / "metadata.jsonl").write_text(text, encoding=encoding)
    found, table = entries(tmp_path)
    assert found == [("sub/é a.png", ["café\u2028table", "again"], "test"), (5, ["x", "y"], None)]
    assert [problem.where.split(":")[-1] for problem in table.problems] == ["7", "9", "11"]


def test_a_caption_file_reaches_no_image_outside_its_folder(tmp_path):
    write_images(tmp_path, ["private.png", "set/a.png"])
    names = ["a.png", "../private.png", str(tmp_path / "private.png")]
    rows = (json.dumps({"file_name": name, "caption": "words"}) for name in names)
    (tmp_path / "set" / "c.jsonl").write_text("\n".join(rows))
    found, table = entries(tmp_path / "set")
    assert [row[0] for row in found] == ["a.png"]
    assert len(table.problems) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no caption file"),
        ({"c.json": b'{"images": [{"id"'}, r"c\.json: not valid JSON"),
        ({"c.jsonl": '{"image": "a", "text": "犬"}'.encode("utf-16")[:-1]}, "within a character"),
        (dict.fromkeys(["a.jsonl", "b.jsonl"], b'{"image": "a", "text": "x"}'), "several caption"),
    ],
)
def test_unreadable_folders_are_explained(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(RaycapError, match=message):
        entries(tmp_path)


def test_tars_in_the_folder_do_not_hide_its_caption_file(tmp_path):
    write_tar(write_table(tmp_path, 4) / "old/0.tar", [next(plain_samples("a"))])
    assert len(entries(tmp_path)[0]) == 4


def test_two_names_never_share_one_file(tmp_path):
    write_images(tmp_path, ["train/0.jpg", "test/0.jpg"])
    rows = (json.dumps({"image": f"{name}/0.jpg", "text": name}) for name in ("test", "train"))
    (tmp_path / "c.jsonl").write_text("\n".join(rows))
    found, table = entries(tmp_path, images=str(tmp_path / "train"))
    assert found == [("train/0.jpg", ["train"], None)] and len(table.problems) == 1


def test_a_coco_id_with_two_images_is_a_problem(tmp_path):
    write_images(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    images = [{"id": i, "file_name": f"{name}.jpg"} for i, name in [(1, "a"), (1, "b"), (2, "c")]]
    notes = [{"image_id": i, "caption": "words"} for i in (1, 2)]
    (tmp_path / "c.json").write_text(json.dumps({"images": images, "annotations": notes}))
    found, table = entries(tmp_path)
    assert found == [(2, ["words"], None)] and "both have id 1" in table.problems[0].cause


def test_a_table_with_no_usable_row_quotes_the_cause(tmp_path):
    write_table(tmp_path, 2, split=lambda _: "holdout")
    with pytest.raises(RaycapError, match=r"no usable row.*'holdout'"):
        entries(tmp_path)
