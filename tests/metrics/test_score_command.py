"""`raycap score`, from its flags to its scores."""

import json

import pytest
from typer.testing import CliRunner

from raycap.cli import app
from raycap.errors import RaycapError
from tests.datasets import image_bytes, write_tar

TEXTS = ["Собака бежит по траве", "Кошка спит на диване", "Лодка плывёт по реке"]


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.json").write_text(json.dumps(dict(enumerate(TEXTS))))

    def call(*arguments):
        command = ["score", *arguments, "--json", "--metrics", "rouge"]
        done = CliRunner().invoke(app, command, catch_exceptions=False)
        return json.loads(done.stdout)["ROUGE_L"]

    return call


def test_each_file_has_flags_of_its_own(tmp_path, score):
    rows = "".join(f"\nimg_{n:03}.jpg,{text},Другой текст здесь" for n, text in enumerate(TEXTS))
    (tmp_path / "refs.csv").write_text(f"foto,anna,boris{rows}", "cp1251")
    (tmp_path / "out.csv").write_text(f"nr,beam,greedy{rows}", "koi8_r")
    flags = ["--set", "data.encoding=cp1251", "--format", "csv", "--image-column", "foto"]
    assert score("out.json", "refs.csv", *flags, "--caption-column", "anna") == 1
    flags += ["--results-encoding", "koi8_r", "--results-image-column", "nr"]
    flags += ["--caption-column", "boris", "--results-caption-column"]
    assert [score("out.csv", "refs.csv", *flags, name) for name in ("beam", "greedy")] == [0, 1]


def test_results_may_give_a_tables_id_column(tmp_path, score):
    rows = "".join(f"\n{n},{'abc'[n]}.jpg,{text}" for n, text in enumerate(TEXTS))
    (tmp_path / "refs.csv").write_text(f"id,image,caption{rows}", "utf-8")
    assert score("out.json", "refs.csv") == 1


def test_shards_take_a_caption_field_and_may_be_damaged(tmp_path, score):
    members = []
    for number, text in enumerate(TEXTS):
        fields = json.dumps({"caption": "other words", "ru": text}).encode()
        members += [(f"{number:05}.png", image_bytes()), (f"{number:05}.json", fields)]
    (tmp_path / "shards").mkdir()
    write_tar(tmp_path / "shards/a.tar", members)
    assert score("out.json", "shards") == 0
    (tmp_path / "shards/b.tar").write_bytes((tmp_path / "shards/a.tar").read_bytes()[:2600])
    with pytest.raises(RaycapError, match=r"b\.tar"):
        score("out.json", "shards")
    assert score("out.json", "shards", "--caption-column", "ru", "--skip-damaged") == 1


def test_a_time_limit_is_finite(score):
    with pytest.raises(RaycapError, match="--time-limit: inf is not a finite"):
        score("out.json", "out.json", "--time-limit", "inf")


def test_failed_images_lower_the_mean_and_special_tokens_do_not(tmp_path, score):
    rows = [{"image": n, "caption": f"<start> {text} </s>"} for n, text in enumerate(TEXTS)]
    rows[0] |= {"caption": None, "error": "truncated"}
    (tmp_path / "out.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert score("out.jsonl", "out.json") == pytest.approx(2 / 3)


def test_references_that_are_largely_unreadable_are_a_stop(tmp_path, score):
    rows = "".join(f"\n{n},{text}\n{n},a,b\n{n},a,b" for n, text in enumerate(TEXTS))
    (tmp_path / "refs.csv").write_text(f"image_id,caption{rows}", "utf-8")
    with pytest.raises(RaycapError, match=r"6 of 9 captions.*data\.max_rejected"):
        score("out.json", "refs.csv")


def test_references_may_list_images_without_captions(tmp_path, score):
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(20)]
    notes = [{"image_id": n, "caption": text} for n, text in enumerate(TEXTS)]
    (tmp_path / "refs.json").write_text(json.dumps({"images": images, "annotations": notes}))
    assert score("out.json", "refs.json") == 1


def test_shards_that_reuse_keys_are_not_merged(tmp_path, score):
    for name, keys in (("a", "012"), ("b", "32")):
        members = [
            (f"{n}.{x}", y) for n in keys for x, y in (("png", image_bytes()), ("txt", b"x"))
        ]
        write_tar(tmp_path / f"shards/{name}.tar", members)
    with pytest.raises(RaycapError, match=r"several images match 2.*data\.prefix_keys=true"):
        score("out.json", "shards", "--set", "data.prefix_keys=false")
