import json

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.samples import texts_at
from raycap.stages.prepare.ingest import ingest
from raycap.storage import Location
from tests.datasets import write_images


def read(place):
    found = inspect_dataset(str(place), DataConfig())
    return {entry.file_name: entry for entry in found.entries}, found.problems


def test_fs_coco(tmp_path):
    for folder in ("raster_sketches", "images"):
        write_images(tmp_path / folder, ["1/10.jpg", "1/11.jpg", "2/12.jpg", "2/13.jpg"])
    for name in ("1/10", "1/11", "2/12", "2/14"):
        (tmp_path / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"text/{name}.txt").write_text(f"A cow\r\nnumber {name[2:]}\n")
    (tmp_path / "val_normal.txt").write_text("11\n")
    (tmp_path / "val_unseen_user.txt").write_text("12\n99\n")
    for place, held_out, extra in (
        (tmp_path, "1/11", 0),
        (tmp_path / "val_unseen_user.txt", "2/12", 1),
    ):
        entries, problems = read(place)
        tested = [name for name, entry in entries.items() if entry.split == "test"]
        assert tested == [f"raster_sketches/{held_out}.jpg"] and len(entries) == 3
        assert len(problems) == 2 + extra
    first = entries["raster_sketches/1/10.jpg"]
    assert (first.captions, first.fields) == (["A cow number 10"], {"drawer": "1"})


def test_stanford_paragraphs_survive_shards(tmp_path):
    data = tmp_path / "data"
    write_images(data, ["VG_100K/1.jpg", "VG_100K/2.jpg", "VG_100K_2/3.jpg"])
    rows = [
        {"url": f"https://example.org/VG/{i}.jpg", "image_id": i, "paragraph": f"Dog {i}. A cat."}
        for i in (1, 2, 3, 1)
    ]
    (data / "paragraphs_v1.json").write_text(json.dumps(rows))
    for split, ids in {"train": [1, 7], "val": [2], "test": [3]}.items():
        (data / f"{split}_split.json").write_text(json.dumps(ids))
    entries, problems = read(data)
    assert [(e.image_id, e.split) for e in entries.values()] == [
        (1, "train"),
        (2, "val"),
        (3, "test"),
    ]
    assert entries["1.jpg"].paragraphs == ["Dog 1. A cat."] * 2 and "image 7" in problems[0].cause
    assert texts_at(entries["2.jpg"], "sentence") == ["Dog 2 .", "A cat ."]
    ingest(str(data), Location.of(tmp_path / "shards"), DataConfig())
    assert read(tmp_path / "shards")[0] == entries


@pytest.mark.parametrize("gap", [",", ";", "\t"])
def test_a_table_over_sketchy_scenes_folders(tmp_path, gap):
    data = tmp_path / "data"
    names = [f"{split}/DRAWING_GT/L0_sample1.png" for split in ("train", "val", "test")]
    write_images(data, names)
    rows = [
        ["Our sketches"],
        ["Image", "Tags", "Sentence", "Paragraph", "Split"],
        [names[0], '"Cow, Fence"', "A cow.", '"A cow, and\na ""fence"". It is tall."', ""],
        ["", "", ""],
        ["L0_sample1.png", "sun", "", "The sun shines.", "val"],
        [names[2].replace("/", "\\"), "", "A tree."],
        ["L0_sample1.png", "", "Which of the three?"],
        [names[0], "", "Too", "many", "", "cells"],
    ]
    (data / "table.csv").write_text("\n".join(map(gap.join, rows)), encoding="utf-8-sig")
    entries, problems = read(data)
    assert [(e.split, e.tags, e.captions, e.paragraphs) for e in map(entries.get, names)] == [
        ("train", ["cow", "fence"], ["A cow."], ['A cow, and\na "fence". It is tall.']),
        ("val", ["sun"], [], ["The sun shines."]),
        ("test", [], ["A tree."], []),
    ]
    assert sorted(problem.where[-2:] for problem in problems) == [":8", ":9"]
    ingest(str(data), Location.of(tmp_path / "shards"), DataConfig())
    assert read(tmp_path / "shards")[0] == entries


def test_a_quote_that_never_closes_swallows_no_rows(tmp_path):
    write_images(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / "table.csv").write_text('image,caption\na.png,"x, y"\nb.png,"open\nc.png,kept\n')
    entries, [problem] = read(tmp_path)
    assert [entry.captions for entry in entries.values()] == [["x, y"], ["kept"]]
    assert problem.where.endswith("table.csv:3") and "its quotes" in problem.cause


def test_lists_from_pandas_and_headers_padded_by_a_spreadsheet(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    text = "image,captions,,\na.png,\"['A dog.', 'A cat.']\",,\nb.png,A dog, and a cat,\n"
    (tmp_path / "table.csv").write_text(text)
    entries, [problem] = read(tmp_path)
    assert entries["a.png"].captions == ["A dog.", "A cat."]
    assert problem.where.endswith(":3") and "Put quotes" in problem.cause
