"""Images that lie apart from their captions, or under other names than the captions give."""

import io
import zipfile

import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.data.shards.shard import read_shard
from raycap.errors import RaycapError
from raycap.stages.prepare.ingest import ingest
from raycap.storage import Location
from tests.data.test_tables import captions, read, splits
from tests.data.test_warnings import files_of, rows, warned
from tests.datasets import image_bytes, write_files

STEMS = ["a.v1", "b 2"]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def each(pattern, content=None):
    return {pattern.format(s): content and content.replace("{}", s) for s in STEMS}


@pytest.mark.parametrize(
    ("images", "texts", "content"),
    [
        ("photos/{}.jpg", "words/{}.txt", "About {}"),
        ("{}.jpg", "captions/{}.jpg.txt", "About {}"),
        ("x/y/{}.png", "{}.caption", "About {}"),
        ("images/all/{}.jpg", "labels/all/{}.json", '{"image": "{}.jpg", "caption": "About {}"}'),
    ],
)
def test_texts_in_a_parallel_folder(tmp_path, images, texts, content):
    table = read(tmp_path, each(images) | each(texts, content))
    assert captions(table) == {images.format(stem): [f"About {stem}"] for stem in STEMS}


@pytest.mark.parametrize(
    "layout", ["{split}/{kind}/{{}}", "{kind}/{split}/{{}}", "{split}_{kind}/{{}}"]
)
def test_each_split_keeps_its_own_texts(tmp_path, layout):
    files = {}
    for split in ("train", "test"):
        files |= each(layout.format(split=split, kind="images") + ".jpg")
        files |= each(layout.format(split=split, kind="texts") + ".txt", split)
    table = read(tmp_path, files)
    assert [r.entry.captions for r in table.records.values()] == [["test"]] * 2 + [["train"]] * 2
    assert list(splits(table).values()) == ["test"] * 2 + ["train"] * 2


def test_texts_with_images_named_by_the_flag(tmp_path):
    files = each("i/{}.jpg") | each("t/{}.txt", "About {}")
    table = read(tmp_path, files, "t", images=str(tmp_path / "i"))
    assert captions(table) == {f"{stem}.jpg": [f"About {stem}"] for stem in STEMS}


def test_two_folders_of_texts_need_a_flag(tmp_path):
    files = each("i/{}.jpg") | each("en/{}.txt", "a dog") | each("de/{}.txt", "ein Hund")
    with pytest.raises(RaycapError, match=r"could both hold.*--caption-column de"):
        read(tmp_path, files)
    assert list(captions(read(tmp_path, {}, caption_column=["de"])).values()) == [["ein Hund"]] * 2
    assert (
        list(captions(read(tmp_path, each("captions/{}.txt", "mine"))).values()) == [["mine"]] * 2
    )


def test_a_detectors_labels_are_no_captions(tmp_path):
    with pytest.raises(RaycapError, match="holds no caption file"):
        read(tmp_path, each("images/{}.jpg") | each("labels/{}.txt", "0 0.5 0.5 0.1 0.1"))


@pytest.mark.parametrize("texts", ["{}.txt", "texts/{}.txt"])
def test_masks_are_no_uncaptioned_images(tmp_path, texts):
    masks = each("{}_mask.png") | each("{}.depth.png") | each("masks/{}.png")
    table = read(tmp_path, each("{}.jpg") | masks | each(texts, "words") | {"c_mask.jpg": None})
    assert list(table.records) == list(each("{}.jpg"))
    assert [problem.where.rpartition("/")[2] for problem in table.problems] == ["c_mask.jpg"]


def test_an_id_finds_the_image_and_not_its_mask(tmp_path):
    table = read(tmp_path, each("rgb/{}.jpg") | each("masks/{}.png") | {"c.csv": rows(*STEMS)})
    assert files_of(table, tmp_path) == list(each("rgb/{}.jpg"))


@pytest.mark.parametrize(
    ("typed", "file"),
    [
        ("my%20caf%C3%A9.jpg", "p/my café.jpg"),
        ("https://x.invalid/p/my%20cat.jpg?w=3&s=a.b", "p/my cat.jpg"),
        ("/data/upload/4/0a1b2c3d-my_cat.jpg", "p/my cat.jpg"),
        ("cat.jpg", "upload/123e4567-e89b-12d3-a456-426614174000_cat.jpg"),
        ("old/place/cat.jpg", "p/cat.jpg"),
        ("cat.png", "p/cat.jpg"),
        ("my+cat.jpg", "p/my cat.jpg"),
        ("12.0", "p/12.jpg"),
        ("cat#3", "p/cat.jpg"),
        ("100%20.jpg", "100%20.jpg"),
    ],
)
def test_a_name_as_another_tool_spells_it(tmp_path, typed, file):
    table = read(tmp_path, {file: None, "100 .jpg": None, "c.csv": rows(typed)})
    assert files_of(table, tmp_path) == [file]


@pytest.mark.parametrize(
    ("typed", "file"),
    [
        ("aaaaaaaa-cat.jpg", "bbbbbbbb-cat.jpg"),
        ("cats/1.jpg", "dogs/1.jpg"),
        ("1.png", "1.jpg"),
        ("20240101-ok.jpg", "unused.jpg"),
    ],
)
def test_a_missing_image_takes_no_other_beside_rows_that_are_right(tmp_path, typed, file):
    table = read(tmp_path, {file: None, "ok.jpg": None, "c.csv": rows("ok.jpg", typed)})
    assert (captions(table), len(table.problems)) == ({"ok.jpg": ["words"]}, 1)


def test_a_moved_image_stays_in_its_split(tmp_path):
    with pytest.raises(RaycapError, match="none of its images was found"):
        read(tmp_path, {"test_images/1.jpg": None, "c.csv": rows("train/1.jpg")})


def test_images_are_ingested_from_zip_files(tmp_path):
    pictures = {name: image_bytes((n, 0, 0)) for n, name in enumerate(["é.png", "b.png", "c.png"])}
    first, *others = pictures.items()
    files = {
        "val.zip": zipped({first[0]: first[1], "__MACOSX/._b.png": b""}),
        "train.zip": zipped({f"deep/{name}": content for name, content in others}),
        "c.csv": rows(*pictures),
    }
    data = write_files(tmp_path / "set", files)
    written = ingest(str(data), Location.of(tmp_path / "out"), DataConfig())
    samples = {s.entry.file_name: s for shard in written.shards for s in read_shard(shard)}
    assert {name: sample.image for name, sample in samples.items()} == pictures
    assert samples["é.png"].entry.split == "val"
    assert list(read(data, {}, "c.csv", images=str(data / "val.zip")).records) == ["é.png"]


def test_texts_find_their_images_in_a_zip_file(tmp_path):
    images = zipped({f"{stem}.png": image_bytes() for stem in STEMS})
    table = read(tmp_path, {"images.zip": images} | each("texts/{}.txt", "words"))
    assert [record.image.read_bytes() for record in table.records.values()] == [image_bytes()] * 2


def test_a_damaged_member_costs_its_row_and_a_cut_zip_file_is_refused(tmp_path):
    members = {f"{n}.png": image_bytes((n, 0, 0)) for n in range(3)}
    content = zipped(members, zipfile.ZIP_STORED).replace(b"IDAT", b"XXXX", 1)
    write_files(tmp_path, {"i.zip": content, "c.csv": rows(*members)})
    found = inspect_dataset(str(tmp_path), DataConfig())
    assert len(found.entries) == 2 and "i.zip: 0.png: cannot be unpacked" in found.problems[0].cause
    with pytest.raises(RaycapError, match=r"i\.zip: not a whole zip file"):
        read(tmp_path, {"i.zip": content[:-30]})
    assert not warned(read(tmp_path, members), "zip")
