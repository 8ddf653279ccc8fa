import html
import json
import re

import pytest

from benchmarks.audit import TYPED_JUNK, spoil
from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.readers.review import read_review
from raycap.errors import RaycapError
from raycap.storage import Location
from raycap.text.boilerplate import boilerplate_reasons
from raycap.web.report import pages
from tests.datasets import image_bytes, write_tar

AS_WRITTEN = "--set", "data.clean=false"
MARKUP = '<script>alert("blue")</script> \x1b[2J {{ 7 * 7 }}'


@pytest.fixture
def data(tmp_path):
    rows = [
        ("red", "train", ["A red wall", "A green field"]),
        ("green", "train", ["Green grass", "green.jpg"]),
        ("blue", "val", ["Blue sky"]),
        ("red", "test", ["Red paint", MARKUP]),
    ]
    lines = []
    for number, (colour, split, captions) in enumerate(rows):
        content = image_bytes(colour.replace("green", "lime"))
        (tmp_path / f"{number}.png").write_bytes(content)
        lines.append({"image": f"{number}.png", "split": split, "captions": captions})
    (tmp_path / "cut.png").write_bytes(b"junk")
    lines.append({"image": "cut.png", "split": "train", "captions": ["lost"]})
    (tmp_path / "captions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path


def test_captions_come_worst_first_with_their_reasons(cli, data):
    done = cli("audit", data, "--json", *AS_WRITTEN)
    lines = list(map(json.loads, done.stdout.splitlines()))
    copy = "its image is a near-duplicate of 3.png in test"
    wrong = {"key": "0.png", "caption": "A green field", "score": 0}
    assert lines[0] == wrong | {"reasons": ["fits its image badly", copy]}
    assert [(x["caption"], x["score"]) for x in lines[1:3]] == [(MARKUP, 0), ("green.jpg", 0.9)]
    assert lines[2]["reasons"] == ["a file name"] and len(lines) == 7
    assert {x["caption"] for x in lines if not x["reasons"]} == {"Green grass", "Blue sky"}
    assert "cut.png: not an image" in done.stderr
    text = cli("audit", data).stdout
    assert "0.png in train and 3.png in test" in text and "\x1b" not in text


def test_the_page_is_bounded_and_keeps_text_as_text(cli, data, monkeypatch):
    monkeypatch.setattr(pages, "MOST_CAPTIONS", 3)
    cli("audit", data, "--out", data / "audit.html", *AS_WRITTEN)
    written = (data / "audit.html").read_text()
    assert "<script" not in written and MARKUP.replace("\x1b", "�") in html.unescape(written)
    assert re.findall(r'<img src="(\w+):', written) == ["data"] * (3 + 2)
    assert "Blue sky" not in written
    with pytest.raises(RaycapError, match=r"name an \.html file"):
        cli("audit", data, "--out", data / "0.png")
    with pytest.raises(RaycapError, match="Choose another name"):
        cli("audit", data, "--out", data / "captions.jsonl")


def test_shards_with_paragraphs_a_repeated_text_and_a_damaged_one(cli, tmp_path):
    def members(numbers):
        for n in numbers:
            texts = {"captions": ["Our shop" + "." * (n % 2)], "paragraphs": [f"It is red. {n}."]}
            yield from [(f"{n}.png", image_bytes()), (f"{n}.json", json.dumps(texts).encode())]

    write_tar(tmp_path / "0.tar", members(range(5)))
    damaged = write_tar(tmp_path / "1.tar", members(range(5, 9)))
    damaged.write_bytes(damaged.read_bytes()[:2600])
    with pytest.raises(RaycapError, match=r"1\.tar"):
        cli("audit", tmp_path)
    done = cli("audit", tmp_path, "--json", "--skip-damaged", "--out", tmp_path / "a.html")
    lines = list(map(json.loads, done.stdout.splitlines()))
    repeated = ["the same text is on 5 images" in x["reasons"] for x in lines]
    assert repeated == [True] * 5 + [False] * 5
    assert (tmp_path / "a.html").read_text().count("<img") >= 10
    with pytest.raises(RaycapError, match="inside shards"):
        cli("audit", tmp_path, "--skip-damaged", "--out", tmp_path / "a.csv")


def test_score_adds_the_cosine_only_when_asked_and_needs_no_references(cli, data, monkeypatch):
    def scores(*arguments):
        return json.loads(cli("score", results, *arguments, "--json").stdout)

    monkeypatch.setenv("PATH", "")  # Without Java.
    results = data.parent / f"{data.name}.json"
    results.write_text(json.dumps({"0": "A red wall", "1": "A red wall", "2": "", "3": "RED"}))
    half = {"SigLIP_cosine": pytest.approx(0.5, abs=1e-3)}
    assert scores(data, "--siglip") == (usual := scores(data)) | half
    assert "CIDEr" in usual and "SigLIP_cosine" not in usual
    assert scores(data, "--metrics", "siglip") == half
    (data / "captions.jsonl").unlink()
    assert scores(data, "--siglip") == half
    shard = write_tar(data / "x.tar", [(x.name, x.read_bytes()) for x in data.glob("?.png")])
    assert scores(shard, "--siglip") == half
    shard.unlink()
    (data / "0.txt").write_text("Only this one has a reference")
    assert scores(data, "--siglip") == half
    with pytest.raises(RaycapError, match="have no caption in"):
        scores(data, "--siglip", "--metrics", "cider")
    for name, cause in [("cut.png", r"cut\.png: not an image"), ("9.png", "have no file in")]:
        results.write_text(json.dumps({name: "red"}))
        with pytest.raises(RaycapError, match=cause):
            scores(data, "--siglip")


def test_the_benchmark_spoils_its_share_and_no_rule_knows_its_typed_junk():
    captions = {f"{n}.jpg": [f"photo {n} text {k}" for k in range(5)] for n in range(100)}
    kinds = spoil(captions, seed=0)
    changed = {(k, x) for k in captions for x in captions[k] if f"photo {k[:-4]} " not in x}
    assert changed == set(kinds) and len(kinds) == 20
    assert not any(boilerplate_reasons(text.format(n=1234), "a.jpg") for text in TYPED_JUNK)


def test_the_page_has_whole_names_and_says_how_to_act(cli, tmp_path):
    name = "holidays/" * 50 + "1.png"
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_bytes(image_bytes())
    (tmp_path / name).with_suffix(".txt").write_text("A red wall")
    cli("audit", tmp_path, "--out", tmp_path / "audit.html")
    written = (tmp_path / "audit.html").read_text()
    assert f">{name}<" in written and "--out DATA/suspects.csv" in written


def test_the_table_is_the_dataset_worst_first_and_never_replaces_a_review(cli, data):
    table = data / "suspects.csv"
    for _ in range(2):
        done = cli("audit", data, "--json", "--out", table, "--out", data / "a.html", *AS_WRITTEN)
    rows = read_review(Location.of(table))
    ranked = [json.loads(line)["caption"] for line in done.stdout.splitlines()]
    assert [row.caption for row in rows] == [row.existing for row in rows] == ranked
    table.write_text(table.read_text().replace("A green field,,", "A green field,,yes", 1))
    records = open_source(str(table), DataConfig(clean=False)).records
    assert records["0.png"].entry.captions == ["A red wall"]
    splits = {name: record.entry.split for name, record in records.items()}
    assert splits == {"0.png": "train", "1.png": "train", "2.png": "val", "3.png": "test"}
    with pytest.raises(RaycapError, match="Choose another name"):
        cli("audit", data, "--out", table)
