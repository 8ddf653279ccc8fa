"""Runs, caches and captions of shards that release 0.1.0 wrote, in all that needs no Ray.

`stages/test_stored_runs_on_ray.py` resumes the stopped runs, and tunes and scores again.
"""

import hashlib
import json
import shutil

import pytest
from typer.testing import CliRunner

import raycap
from raycap.cli import app
from tests.stored_runs import (
    IMAGES,
    PROJECT,
    V1,
    assert_holds,
    enter_project,
    read,
    same_command,
    stamps,
)


@pytest.fixture(autouse=True)
def no_ray(monkeypatch, tmp_path):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("this needs no Ray"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # A GPU rounds to bf16.
    yield
    # A Ray that other tests left running is joined without `ray.init`, but not without a log.
    assert not list(tmp_path.rglob("*ray.log"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch, "finished")


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_run_finds_all_its_data_in_the_cache_and_pruning_leaves_that(run):
    before = stamps(run.parent / "cache")
    cli("cache", "--storage", run.parent, "--prune")
    cli("prepare", *same_command(run))
    assert stamps(run.parent / "cache") == before


def test_a_finished_run_repeats_no_work(run):
    """Another key for the data, tune/results.json or scores.json would start that stage again."""
    before = stamps(run.parent)
    result = raycap.run("shards", recipe=run / "config.yaml", storage=run.parent, name=run.name)
    assert result.scores == read(PROJECT / "storage/finished/scores.json")
    written = {file.name for file, stamp in stamps(run.parent).items() if before.get(file) != stamp}
    # The page is not stored, and the card and the dials' ranges come with it.
    reports = {"report.html", "README.md", "dials.json"}
    assert written <= {"config.yaml", "run.json", "problems.json"} | reports


@pytest.mark.parametrize("name", ["finished", "stopped-joint"])
def test_a_run_needs_neither_its_recipe_nor_the_source_of_its_encoder(tmp_path, monkeypatch, name):
    run = enter_project(tmp_path, monkeypatch, name)
    shutil.rmtree("tiny-dinov2")
    if name == "finished":  # Its model has a copy.
        shutil.rmtree(run.parent / "cache/encoders")
    cli("prepare", "shards", "--storage", run.parent, "--name", name)
    stored = read(PROJECT / "storage" / name / "run.json")
    assert read(run / "run.json")["dataset"] == stored["dataset"]


def test_the_report_is_written_again_with_nothing_missing(run):
    cli("run", *same_command(run))  # Records where the shards lie now.
    (run / "model/README.md").unlink()
    (run / "report.html").unlink()
    result = CliRunner().invoke(app, ["report", str(run)], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    page, score = (run / "report.html").read_text(), read(run / "scores.json")["test"]["CIDEr"]
    assert f"{score:.3f}" in page and f"{score:.3f}" in (run / "model/README.md").read_text()
    assert "data:image/" in page


@pytest.mark.parametrize("name", ["stopped-joint", "stopped-frozen", "stopped-transformer"])
def test_a_stopped_run_is_recognised_and_has_a_report(tmp_path, monkeypatch, name):
    run = enter_project(tmp_path, monkeypatch, name)
    before = stamps(run / "checkpoints")
    cli("prepare", *same_command(run))
    cli("report", run)
    assert stamps(run / "checkpoints") == before and (run / "report.html").is_file()


def test_compare_gives_the_same_scores_and_intervals(run):
    twin = shutil.copytree(run, run.with_name("twin"))
    assert_holds(json.loads(cli("compare", run, twin, "--json")), read(V1 / "compared.json"))


def test_the_caption_command_writes_the_captions_that_the_run_scored(run):
    lines = cli("caption", run, *IMAGES).splitlines()
    scored = {row["image_id"]: row["caption"] for row in read(run / "captions-test.json")}
    assert lines == [f"{image}\t{scored[f'images/{image.name}']}" for image in IMAGES]


def fingerprint(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def copy_captions_of_shards(shards, out):
    """A result's name holds a hash of its shard's path, so rename each as 0.1.0 would name it."""
    out.mkdir()
    record, old, new = read(PROJECT / "captioned/_captions.json"), [], []
    for name in ("train/000000", "train/000001", "val/000000", "test/000000"):
        before, now = (fingerprint(f"{at}/{name}.tar")[:8] for at in ("/data/v1/shards", shards))
        [file] = (PROJECT / "captioned").glob(f"*-{before}-*.parquet")
        old.append(file.name)
        new.append(file.name.replace(before, now))
        shutil.copy(file, out / new[-1])
    assert fingerprint(old) == record["parts"]
    (out / "_captions.json").write_text(json.dumps(record | {"parts": fingerprint(new)}))


def test_a_folder_of_captions_of_shards_is_recognised_as_complete(run, tmp_path):
    shards, out = tmp_path / "shards", tmp_path / "captioned"
    copy_captions_of_shards(shards, out)
    before = stamps(out)
    assert cli("caption-shards", run, shards, "--out", out).startswith("30 captions")
    assert stamps(out) == before
    with pytest.raises(raycap.RaycapError, match="other settings"):
        cli("caption-shards", run, shards, "--out", out, "--skeleton-gamma", 0.5)
