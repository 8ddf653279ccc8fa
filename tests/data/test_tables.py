"""Tables as people save them, and as other tools lay them out."""

import csv
import io
import json
import random
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raycap.config import DataConfig
from raycap.data.readers import open_captions, open_source
from raycap.data.shards.shard import read_shard
from raycap.errors import RaycapError
from raycap.stages.prepare.ingest import ingest
from raycap.storage import Location
from tests.datasets import image_bytes, random_caption, write_files

PHOTOS = {"img/a.jpg": None, "img/b.jpg": None}
CLEAN = {"a.jpg": ["A café, open.", "NA"], "b.jpg": ['007 says "hi"']}


def captions(table):
    return {name: record.entry.captions for name, record in table.records.items()}


def read(folder, files, name="", **config):
    table = open_source(str(write_files(folder, files) / name), DataConfig(**config))
    stats = table.read_stats()
    assert stats.read == stats.used + stats.rejected
    return table


def splits(table):
    return {name: record.entry.split for name, record in table.records.items()}


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(rows, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


@pytest.mark.parametrize("seed", range(60))
def test_a_written_table_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(f"é {rng.randrange(8)}.v1.jpg", random_caption(rng)) for _ in range(20)]
    names = rng.choice([("image", "caption"), ("File Name", "Description"), ("IMG", "comment")])
    order = rng.choice([1, -1])
    objects = [dict(zip(names, row, strict=True)) for row in rows]
    dialect = {"delimiter": rng.choice(",;|\t"), "quoting": rng.choice([0, csv.QUOTE_ALL])}
    cells = [["Title"], [], *(row[::order] for row in [names, *rows[:9], ("", ""), *rows[9:]])]
    texts = [as_csv(cells, **dialect)] * 3 + [
        json.dumps(objects),
        "\n".join(map(json.dumps, objects)),
    ]
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    content = as_parquet(objects) if seed % 6 == 5 else texts[seed % 6].encode(encoding)
    table = open_captions(str(write_files(tmp_path, {"table": content}) / "table"))
    assert captions(table) == {n: [text for name, text in rows if name == n] for n, _ in rows}
    assert (table.read, table.problems) == (20, [])


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_spoilt_every_caption_is_accounted_for(tmp_path, seed):
    rng = random.Random(seed)
    rows = [
        {
            "image": f"{rng.choice(['a', 'A', 'b', 'img/b', 'gone'])}.jpg",
            "captions": rng.choices(["words", "...", "x" * 20_001], [6, 2, 1], k=rng.randint(1, 3)),
            "split": rng.choice(["train", "test", None]),
        }
        for _ in range(12)
    ]
    table = read(tmp_path, PHOTOS | {"c.jsonl": "\n".join([*map(json.dumps, rows), "{cut"])})
    assert table.read == sum(len(row["captions"]) for row in rows) + 1


@pytest.mark.parametrize(
    "content",
    [
        b'sep=;\r\nImage;Text\r\na.jpg;A caf\xe9, open.\r\nb.jpg;"007 says ""hi"""\r\na.jpg;NA',
        "image_name| comment_number| comment\na.jpg| 0| A café, open.\na.jpg| 1| NA\n"
        'b.jpg| 0| 007 says "hi"',
        'a.jpg\tA café, open.\nb.jpg\t007 says "hi"\na.jpg\tNA',
        'Nr;Foto;Inhalt\n1;a.jpg;A café, open.\n2;b.jpg;007 says "hi"\n3;a.jpg;NA',
        '[Draft] list\nimg,caption_1,caption_2\na.jpg,"A café, open.",NA\nb.jpg,007 says "hi",',
        'image,text\nA.JPG,"A café, open." \nA.JPG,NA\nb.jpg,"007 says \\"hi\\""',
        'id,text\na,"A café, open."\na,NA\nb,007 says "hi"',
        "image,text\na.jpg,\"['A café, open.'\n 'NA']\"\nb.jpg,007 says \"hi\"",
        'a.jpg#0\t"A café, open."\t\na.jpg#1\tNA\t\n\t\t\nb.jpg#0\t"007 says ""hi"""\t',
        'a.jpg#0,"A café, open.",\na.jpg#1,NA,\n,,\nb.jpg#0,"007 says ""hi""",',
        'a.jpg#0 A café, open.\na.jpg#1 NA\nb.jpg#0 007 says "hi"',
        json.dumps(CLEAN, indent=1),
        json.dumps({"data": [{"image": name, "text": texts} for name, texts in CLEAN.items()]}),
    ],
    ids=range(13),
)
def test_other_ways_of_saving_give_the_same(tmp_path, content):
    table = read(tmp_path, PHOTOS | {"captions.txt": content})
    assert (captions(table), table.problems) == (CLEAN, [])


def test_stray_quotes_are_text_and_a_row_without_its_bar_is_rejected(tmp_path):
    rows = ['a.jpg| 0| " Stop', 'a.jpg| 1| It is 5"', "b.jpg| 4   A dog", 'b.jpg| 0| "Go"']
    text = "\n".join(["image_name| comment_number| comment", *rows])
    copies = {f"all/{name}": None for name in ("a.jpg", "b.jpg", "all/a.jpg", "all/b.jpg")}
    table = read(tmp_path, copies | {"results.csv": text})
    assert captions(table) == {"a.jpg": ['" Stop', 'It is 5"'], "b.jpg": ['"Go"']}
    assert [problem.where[-13:] for problem in table.problems] == ["results.csv:4"]


def test_unclear_columns_are_named_by_flags(tmp_path):
    files = PHOTOS | {"t.csv": "pic,en,de,set\na.jpg,a dog,ein Hund,dev"}
    with pytest.raises(RaycapError, match=r"'en' and 'de' could both hold .* --caption-column"):
        read(tmp_path, files)
    with pytest.raises(RaycapError, match=r"no column 'fr'.*'pic', 'en'"):
        read(tmp_path, files, caption_column=["fr"])
    table = read(tmp_path, files, caption_column=["DE", "en"], split_column="set")
    assert (captions(table), splits(table)) == ({"a.jpg": ["ein Hund", "a dog"]}, {"a.jpg": "val"})


def test_the_format_can_be_named(tmp_path):
    files = {"a.jpg": None, "a.txt": "beside", "c.csv": "image,text\na.jpg,table"}
    assert captions(read(tmp_path, files)) == {"a.jpg": ["table"]}
    assert captions(read(tmp_path, files, format="txt")) == {"a.jpg": ["beside"]}
    with pytest.raises(RaycapError, match="holds no shard"):
        read(tmp_path, files, format="webdataset")


def test_other_encodings_are_read_and_in_utf8_a_stray_byte_costs_its_row(tmp_path):
    text = "image,text\na.jpg,Собака бежит по зелёной траве\n"
    guessed = read(tmp_path, PHOTOS | {"c.csv": text.encode("cp1251")})
    stated = read(tmp_path, {}, encoding="cp1251")
    assert captions(guessed) == captions(stated) == {"a.jpg": ["Собака бежит по зелёной траве"]}
    table = read(tmp_path, {"c.csv": text.encode() + b"b.jpg,caf\xe9"})
    assert list(table.records) == ["a.jpg"] and "not UTF-8" in table.problems[0].cause


def test_names_from_other_machines(tmp_path):
    decomposed = unicodedata.normalize("NFD", "img/é.jpg")
    files = dict.fromkeys([decomposed, "img/b.jpg", "img/COCO_val2014_000042.jpg"])
    table = read(tmp_path, files | {"c.csv": "image,text\né.jpg,x\nC:\\Me\\b.jpg,y\n42,z"})
    assert [r.image.relative_to(Location.of(tmp_path)) for r in table.records.values()] == [*files]


def coco(name):
    return json.dumps(
        {
            "images": [{"id": 1.0, "filename": name}],
            "annotations": [{"image_id": 1, "caption": "x"}],
        }
    )


def test_cocos_folder_of_annotations(tmp_path):
    files = {"annotations/instances_train2014.json": "never read"}
    for split in ("train", "val"):
        files[f"annotations/captions_{split}2014.json"] = coco(f"{split}.jpg")
        files[f"{split}2014/{split}.jpg"] = None
    table = read(tmp_path, files)
    assert (splits(table), table.warnings) == ({"train.jpg": "train", "val.jpg": "val"}, [])
    with pytest.raises(RaycapError, match="several caption files"):
        read(tmp_path, {"annotations/captions_val2017.json": coco("val.jpg")})
    assert splits(read(tmp_path, {}, "annotations/cap*2014.json", images=str(tmp_path))) == splits(
        table
    )
    with pytest.raises(RaycapError, match=r"captions_val2014\.json: not valid JSON"):
        read(tmp_path, {"annotations/captions_val2014.json": coco("val.jpg")[:-9]})


def test_an_image_in_two_splits_files_stays_in_the_test_set(tmp_path):
    rows = {"train.csv": "image,text\na.jpg,x\nb.jpg,x", "test.csv": "image,text\nb.jpg,y"}
    table = read(tmp_path, PHOTOS | rows)
    assert sorted(splits(table).values()) == ["test", "train"]
    assert "also in test" in table.problems[0].cause


def test_an_imagefolder_whose_splits_reuse_names(tmp_path):
    row = {"file_name": "0.jpg", "text": "words"}
    files = {
        "train/metadata.jsonl": json.dumps(row),
        "validation/metadata.csv": "file_name,text\n0.jpg,words",
        "test/metadata.parquet": as_parquet([row]),
    }
    images = {"train/0.jpg": "train", "validation/0.jpg": "val", "test/0.jpg": "test"}
    table = read(tmp_path, files | dict.fromkeys(images))
    assert splits(table) == images
    assert all(record.image.uri.endswith(name) for name, record in table.records.items())


@pytest.mark.parametrize(
    "name", ["data_{}", "part.{}", "part-0000{}-c000.snappy", "5f" * 16 + "-{}"]
)
def test_the_parts_of_one_table_are_read_together(tmp_path, name):
    files = {
        f"{name.format(n)}.parquet": as_parquet([{"image": image, "text": t} for t in texts])
        for n, (image, texts) in enumerate(CLEAN.items())
    }
    assert captions(read(tmp_path, files | PHOTOS)) == CLEAN


def test_hub_parquet_with_embedded_images(tmp_path):
    def row(shade, path, text):
        content = image_bytes((shade, 0, 0)) if shade else b"junk"
        return {"image": {"bytes": content, "path": path}, "text": text, "vector": [0.5], "n": 1}

    parts = {
        "train-00000-of-00002": [row(1, "a.png", "one"), row(2, "x.png", "two"), row(0, "j", "no")],
        "train-00001-of-00002": [row(3, "x.png", "three"), row(1, "a.png", "again")],
        "validation-00000-of-00001": [row(4, None, "four")],
        "test-00000-of-00001": [row(5, "e.png", "five")],
    }
    files = {f"data/{name}.parquet": as_parquet(r, row_group_size=2) for name, r in parts.items()}
    data = write_files(tmp_path / "hub", files | {"README.md": "", "dataset_infos.json": "{}"})
    written = ingest(str(data), Location.of(tmp_path / "out"), DataConfig())
    samples = [sample for shard in written.shards for sample in read_shard(shard)]
    assert {s.image: (s.entry.split, *s.entry.captions) for s in samples} == {
        image_bytes((1, 0, 0)): ("train", "one", "again"),
        image_bytes((2, 0, 0)): ("train", "two"),
        image_bytes((3, 0, 0)): ("train", "three"),
        image_bytes((4, 0, 0)): ("val", "four"),
        image_bytes((5, 0, 0)): ("test", "five"),
    }
    assert {"a.png", "e.png"} < {s.entry.image_id for s in samples}
    assert samples[0].entry.fields == {"n": 1}
    assert [p.where.split("/")[-1] for p in written.problems] == [
        "train-00000-of-00002.parquet: row 2"
    ]
    with pytest.raises(RaycapError, match="not a whole Parquet file"):
        read(data, {name: content[:-9] for name, content in list(files.items())[:1]})


def test_images_with_text_files_beside_them(tmp_path):
    texts = {
        "train/猫 1.v2.TXT": "A cat.\r\nAnother. \r\n".encode("utf-16"),
        "train/b.png.txt": "café".encode("cp1252"),
        "test/c.json": '{"caption": "from JSON"}',
        "test/orphan.txt": "no image",
        "test/README.txt": "about",
    }
    images = ["train/猫 1.v2.JPG", "train/b.png", "test/c.jpg", "test/bare.jpg", "test/._c.jpg"]
    table = read(tmp_path, texts | dict.fromkeys(images))
    assert captions(table) == {
        "train/猫 1.v2.JPG": ["A cat.", "Another."],
        "train/b.png": ["café"],
        "test/c.jpg": ["from JSON"],
    }
    assert splits(table)["test/c.jpg"] == "test"
    assert [p.where.rpartition("/")[2] for p in table.problems] == ["bare.jpg", "orphan.txt"]


def test_a_datasets_own_runs_are_no_part_of_it(tmp_path):
    ours = ["runs/a/.lock", "runs/a/run.json", "runs/cache/shards/0/train/0.tar"]
    table = read(tmp_path, {"a.jpg": None, "a.txt": "words"} | dict.fromkeys(ours, ""))
    assert (captions(table), table.warnings) == ({"a.jpg": ["words"]}, [])


def test_links_out_of_the_dataset_need_asking(tmp_path):
    rows = "image,text\na.jpg,x\nfile.jpg,x\nfolder/s.jpg,x\ninner.jpg,x"
    write_files(tmp_path, {"away/s.jpg": None, "away/s.txt": "secret", "set/a.jpg": None})
    data = tmp_path / "set"
    for link, target in {
        "file.jpg": "../away/s.jpg",
        "folder": "../away",
        "inner.jpg": "a.jpg",
    }.items():
        (data / link).symlink_to(target)
    assert list(read(data, {"c.csv": rows}).records) == ["a.jpg", "inner.jpg"]
    assert len(read(data, {}, follow_links=True).records) == 4
    (data / "a.txt").symlink_to("../away/s.txt")
    assert list(read(data, {"inner.txt": "x"}, format="txt").records) == ["inner.jpg"]


def test_a_linked_folder_of_images_and_the_hubs_cache_are_followed(tmp_path):
    table = {"c.csv": "image,text\na.jpg,x"}
    write_files(tmp_path, {"photos/a.jpg": None, "blobs/1f": None})
    (write_files(tmp_path / "set", table) / "images").symlink_to("../photos")
    assert str(tmp_path / "photos") in read(tmp_path / "set", {}).warnings[0]
    (write_files(tmp_path / "snapshots/0", table) / "a.jpg").symlink_to("../../blobs/1f")
    assert list(read(tmp_path / "snapshots/0", {}).records) == ["a.jpg"]


def test_deep_nesting_costs_its_row(tmp_path):
    rows = (f'{{"image": "a.jpg", "text": "x", "f": {"[" * n}{"]" * n}}}' for n in (9, 99, 99_999))
    table = read(tmp_path, PHOTOS | {"c.jsonl": "\n".join(rows)})
    assert captions(table) == {"a.jpg": ["x"]} and "nested over 64" in table.problems[0].cause
