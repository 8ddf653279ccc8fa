import codecs
import csv
import json
import os

import pyarrow.parquet as pq
import pytest

from raycap.cli import caption
from raycap.config import DataConfig
from raycap.data.readers import open_source
from raycap.data.readers.rows import TableOptions
from raycap.errors import RaycapError
from raycap.metrics.results import read_results
from raycap.storage import Location
from tests.datasets import image_bytes, plain_samples, write_images, write_tar

NAMES = ["out.CSV", "out.jsonl", "out.parquet"]


def as_results(file):
    return read_results(Location.of(file), TableOptions())


def as_dataset(data, **settings):
    table = open_source(str(data), DataConfig(clean=False, **settings))
    assert not table.problems
    return {record.image.uri: record.entry.captions for record in table.records.values()}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", [".", "photos", "elsewhere/deep"])
def test_a_table_reads_back_wherever_it_lies(
    tmp_path, cli, model, photos, script, monkeypatch, name, folder
):
    monkeypatch.chdir(tmp_path)
    status, _, said = cli("caption", model, "photos", "--n-best", 2, "--out", f"{folder}/{name}")
    is_elsewhere = folder.startswith("elsewhere")
    assert (status, said.count("needs --images")) == (0, is_elsewhere)
    monkeypatch.chdir("/")
    file, files = tmp_path / folder / name, sorted(map(str, photos.rglob("*.png")))
    expected = {image: [text] for image, text in zip(files, script.captions, strict=True)}
    if is_elsewhere:
        with pytest.raises(RaycapError, match="Name their folder with --images"):
            as_dataset(file)
    else:
        assert as_dataset(file) == as_dataset(file.parent) == expected
    assert as_dataset(file, images=str(photos)) == expected
    assert list(as_results(file).values()) == script.captions


def test_each_format_has_its_columns(tmp_path, cli, model, photos):
    for name in NAMES:
        printed = cli("caption", model, photos, "--json", "--n-best", 2, "--out", photos / name)[1]
    lines = [json.loads(line) for line in printed.splitlines()]
    lines = [line | {"image": os.path.relpath(line["image"], photos)} for line in lines]
    assert list(map(json.loads, (photos / "out.jsonl").read_bytes().splitlines())) == lines
    assert pq.read_table(photos / "out.parquet").to_pylist() == lines
    assert (photos / "out.CSV").read_bytes().startswith(codecs.BOM_UTF8)
    with (photos / "out.CSV").open(encoding="utf-8-sig") as file:
        assert list(csv.DictReader(file))[1] == {
            "image": "'=2.png",
            "caption": lines[1]["caption"],
            "confidence": str(lines[1]["confidence"]),
            "calibrated": "false",
            "keywords": ", ".join(lines[1]["keywords"]),
            "approved": "",
            "rejected": "",
            "stamp": lines[1]["stamp"],
        }


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_table_resumes(tmp_path, cli, model, photos, script, monkeypatch, name):
    monkeypatch.setattr("raycap.captioner.BATCH_SIZE", 2)
    script.stop_at = 2
    assert cli("caption", model, photos, "--out", tmp_path / name)[0] == 130
    assert len(as_results(tmp_path / name)) == 2
    script.stop_at = None
    (tmp_path / "link").symlink_to(photos)
    _, printed, said = cli("caption", model, tmp_path / "link", photos, "--out", tmp_path / name)
    assert list(as_results(tmp_path / name).values()) == script.captions
    assert script.calls == 3 and len(printed.splitlines()) == 1 and "Skipped 2 images" in said


def test_rows_are_on_disk_before_the_next_batch(tmp_path, cli, model, photos, monkeypatch):
    out, seen, take = tmp_path / "out.parquet", [], caption.take_batch
    monkeypatch.setattr(caption, "take_batch", lambda *x: seen.append(out.exists()) or take(*x))
    cli("caption", model, photos, "--out", out)
    assert seen == [False, True]


def test_corrections_stay_until_overwrite(tmp_path, cli, model, photos, script):
    saved = b"image;note;caption;confidence;calibrated;keywords\r\n1.png;ok;Mine.;0,5;FALSCH;"
    (out := photos / "out.csv").write_bytes(saved)
    cli("caption", model, photos, "--out", out)
    assert saved.splitlines()[1] in out.read_bytes()
    assert list(as_results(out).values()) == ["Mine.", *script.captions[:2]]
    cli("caption", model, photos, "--out", out, "--overwrite")
    assert len(results := as_results(out)) == 3 and "Mine." not in results.values()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "content", [b"image,caption\n1.png,Mine\n", b'{"image": "1.png"}', b"caf\xe9", b"[1]"]
)
def test_another_file_is_refused_before_the_model_loads(tmp_path, cli, name, content):
    (out := tmp_path / name).write_bytes(content)
    status, _, said = cli("caption", "no-model", "no-image", "--out", out)
    assert status == 1 and f"{out}: exists" in said and out.read_bytes() == content


def test_shards_resume_and_a_name_that_is_not_utf8_is_reported(tmp_path, cli, model, script):
    shard, out = write_tar(tmp_path / "0.tar", plain_samples("ab")), tmp_path / "out.csv"
    (odd := tmp_path / os.fsdecode(b"caf\xe9.png")).write_bytes(image_bytes())
    cli("caption", model, shard, "--out", out)
    status, _, said = cli("caption", model, shard, odd, "--out", out)
    assert status == 1 and "is not UTF-8" in said
    assert list(as_results(out)) == ["a.png", "b.png"] and script.calls == 2


def test_min_confidence_leaves_rows_out_and_says_so(tmp_path, cli, model, photos, script):
    out = photos / "out.csv"
    _, printed, said = cli("caption", model, photos, "--out", out, "--min-confidence", 0.02)
    assert list(as_results(out)) == ["=2.png", "sub/é 3.png"] and len(printed.splitlines()) == 3
    assert "1 of 3 captions are below" in said and said.count("not calibrated") == 1


def test_only_tables_with_a_confidence_are_unguarded(tmp_path):
    write_images(tmp_path, ["1.png"])
    for column, text in [("confidence", "-A dog"), ("rating", "'-A dog")]:
        (file := tmp_path / "a.csv").write_text(f"\ufeffimage,caption,{column}\n1.png,'-A dog,1\n")
        assert list(as_dataset(file).values()) == [[text]] and as_results(file) == {"1.png": text}


def test_other_tables_cannot_lead_out_of_their_folder(tmp_path, photos):
    (tmp_path / "data").mkdir()
    (file := tmp_path / "data/a.csv").write_text(f"image,caption,confidence\n{photos}/1.png,A,1\n")
    with pytest.raises(RaycapError, match="none of its images was found"):
        as_dataset(file)


def test_shards_that_reuse_a_key_late_give_rows_of_two_names(tmp_path, cli, model, script):
    for number, keys in enumerate(["a", "b", "ca"]):
        write_tar(tmp_path / f"shards/{number}.tar", plain_samples(keys))
    for _ in range(2):
        assert cli("caption", model, tmp_path / "shards", "--out", tmp_path / "out.csv")[0] == 0
    assert list(as_results(tmp_path / "out.csv")) == ["a.png", "b.png", "c.png", "2.tar/a.png"]
    assert script.calls == 4
