"""No caption is lost, or goes to the wrong image or split."""

import json

import pytest
from typer.testing import CliRunner

from raycap.cli import app
from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.errors import RaycapError
from tests.data.test_tables import captions, read, splits
from tests.datasets import plain_samples, write_files, write_tar

PHOTOS = dict.fromkeys(["1.jpg", "2.jpg", "3.jpg"])


def rows(*names):
    return "\n".join(["image,caption", *(f"{name},words" for name in names)])


def line(name):
    return json.dumps({"image": name, "caption": "words"})


def files_of(table, root):
    return sorted(record.image.uri.removeprefix(f"{root}/") for record in table.records.values())


def warned(found, words):
    return sum(words in warning for warning in found.warnings) == 1


@pytest.mark.parametrize(
    ("tables", "images"),
    [
        ({"train.csv": rows("1.jpg", "2.jpg"), "test.csv": rows("1.jpg")}, ["test", "train"]),
        ({"b/metadata.csv": rows("1.jpg", "2.jpg"), "a/metadata.csv": rows("1.jpg")}, ["a", "b"]),
        ({"c.csv": rows("/me/a/1.jpg", "/me/b/2.jpg", "/me/b/1.jpg")}, ["all/a", "all/b"]),
    ],
)
def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path, tables, images):
    right = [f"{folder}/1.jpg" for folder in images]
    table = read(tmp_path, tables | dict.fromkeys([*right, f"{images[0]}/2.jpg"]))
    assert files_of(table, tmp_path) == right
    assert len(table.problems) == 1 and "2.jpg" in table.problems[0].cause


def test_splits_may_be_taken_from_another_splits_folder(tmp_path):
    images = ["train/1.jpg", "train/2.jpg", "val2014/COCO_val2014_3.jpg"]
    tables = {"train.csv": rows("1.jpg", "COCO_val2014_3.jpg"), "test.csv": rows("2.jpg")}
    table = read(tmp_path, tables | dict.fromkeys(images))
    assert (files_of(table, tmp_path), table.warnings) == (images, [])


def test_a_lone_table_may_split_anew_unless_names_repeat(tmp_path):
    text = "image,caption,split\n1.jpg,x,train\n2.jpg,x,train\n3.jpg,x,train"
    images = dict.fromkeys(["train/1.jpg", "test/2.jpg", "test/3.jpg"])
    assert len(read(tmp_path, images | {"c.csv": text}).records) == 3
    table = read(tmp_path, {"test/1.jpg": None})
    assert list(table.records) == ["1.jpg"] and "found only as" in table.problems[0].cause


@pytest.mark.parametrize(
    "rest", ["image_url,caption\n1,http://x.invalid/2.jpg", "coco_id,text\n1,2"]
)
def test_a_rows_number_is_not_its_image(tmp_path, rest):
    table = read(tmp_path, PHOTOS | {"c.csv": f"id,{rest},words"})
    assert files_of(table, tmp_path) == ["2.jpg"]


def test_ids_that_may_only_count_the_rows_must_fit_the_images(tmp_path):
    assert len(read(tmp_path, PHOTOS | {"c.csv": "id,text\n1,x\n2,y\n3,z"}).records) == 3
    with pytest.raises(RaycapError, match=r"'id' may only count the rows.*--image-column id"):
        read(tmp_path, {"c.csv": "id,text\n0,x\n1,y\n2,z"})
    assert list(read(tmp_path, {}, image_column="id").records) == ["1.jpg", "2.jpg"]


@pytest.mark.parametrize(
    "tables",
    [
        {"train.jsonl": line("train/1.jpg"), "train.csv": rows("x"), "test.csv": rows("2.jpg")},
        {"train/captions.json": f"[{line('1.jpg')}]", "test/captions.csv": rows("2.jpg")},
    ],
)
def test_splits_of_different_kinds_are_read_together(tmp_path, tables):
    table = read(tmp_path, tables | {"train/1.jpg": None, "test/2.jpg": None})
    assert sorted(splits(table).values()) == ["test", "train"] and not table.problems


def test_folders_that_look_like_splits(tmp_path):
    images = dict.fromkeys(["train2017/1.jpg", "val2017/2.jpg"])
    table = read(tmp_path / "table", images | {"metadata.csv": rows(*images)})
    assert list(splits(table).values()) == ["train", "val"]
    table = read(tmp_path / "table", {}, split_folders=False)
    assert set(splits(table).values()) == {None}
    texts = {name.replace("jpg", "txt"): "words" for name in images}
    assert list(splits(read(tmp_path / "texts", images | texts)).values()) == ["train", "val"]
    for name in images:
        write_tar(tmp_path / "tars" / name.replace("jpg", "tar"), plain_samples([name]))
    found = open_source(str(tmp_path / "tars"), DataConfig())
    assert [shard.split for shard in found.shards] == ["train", "val"]


def test_folders_of_subjects_are_no_splits(tmp_path):
    images = dict.fromkeys(["train_station/1.jpg", "test_tubes/2.jpg"])
    assert not read(tmp_path, images | {"c.csv": rows(*images)}).warnings


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("more", ["Cropped from IMG_1.jpg, by me", "2.jpg, too", "1,000 fleas"])
def test_a_cell_of_several_lines_stays_whole(tmp_path, more, order):
    cells = [("image", "caption"), ("1.jpg", f'"A dog, wet.\n{more}"'), ("2.jpg", "a cat")]
    table = read(tmp_path, PHOTOS | {"c.csv": "\n".join(",".join(row[::order]) for row in cells)})
    assert captions(table) == {"1.jpg": [f"A dog, wet.\n{more}"], "2.jpg": ["a cat"]}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("ending", ["", ".jpg"])
def test_two_stray_quotes_swallow_no_rows(tmp_path, ending, order):
    texts = ['"Open sign', "a dog", 'a pizza of 12"']
    cells = [("image_id", "caption"), *((f"{n}{ending}", t) for n, t in enumerate(texts, 1))]
    table = read(tmp_path, PHOTOS | {"c.csv": "\n".join(",".join(row[::order]) for row in cells)})
    assert list(captions(table).values()) == [[text] for text in texts]


def test_another_tables_repeated_columns_do_no_harm(tmp_path):
    files = {"captions.csv": rows(*PHOTOS), "dataset_stats.csv": "name,count,count\nx,1,2"}
    assert len(read(tmp_path, PHOTOS | files).records) == 3
    with pytest.raises(RaycapError, match="two columns called 'text'"):
        read(tmp_path, {"captions.csv": "image,text,text\n1.jpg,x,y"})


@pytest.mark.parametrize("ending", ["", ".jpg"])
def test_an_id_stays_the_id_and_is_scored(tmp_path, ending):
    table = read(tmp_path / "set", PHOTOS | {"c.csv": "image_id,caption\n1,a dog\n2,a cat"})
    entries = [record.entry for record in table.records.values()]
    assert [(e.image_id, e.file_name) for e in entries] == [("1", "1.jpg"), ("2", "2.jpg")]
    results = [{"image_id": e.image_id + ending, "caption": e.captions[0]} for e in entries]
    write_files(tmp_path, {"r.json": json.dumps(results)})
    command = ["score", str(tmp_path / "r.json"), str(tmp_path / "set"), "--metrics", "rouge"]
    scores = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert scores == {"ROUGE_L": pytest.approx(1)}


def test_repeated_names_lose_no_caption_silently(tmp_path):
    table = read(tmp_path / "a", PHOTOS | {"c.json": '{"1.jpg": "a dog", "1.jpg": "a pup"}'})
    assert captions(table) == {"1.jpg": ["a dog", "a pup"]}
    with pytest.raises(RaycapError, match=r"differ only in case.*--caption-column from 'Caption'"):
        read(tmp_path / "b", PHOTOS | {"c.csv": "image,Caption,caption\n1.jpg,a dog,a pup"})
    for name, text in (("Caption", "a dog"), ("caption", "a pup")):
        assert captions(read(tmp_path / "b", {}, caption_column=[name])) == {"1.jpg": [text]}


def test_a_paragraph_of_several_lines_gives_no_warning(tmp_path):
    files = {"1.jpg": None, "c.csv": 'image,caption\n1.jpg,"A dog.\nHowever, it is wet."'}
    assert not read(tmp_path, files).warnings
