"""What the release at commit 86151c2 stored opens whole, and gives the same results.

`stages/test_stored_86151c2_on_ray.py` resumes the stopped runs.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import raycap
from raycap.cli import app
from raycap.models.folder import ModelFolder
from raycap.models.vision.int8 import int8_trouble
from raycap.storage import Location
from tests.stored_runs import assert_holds, read, stamps

STORED = Path(__file__).parent / "stored" / "v1-86151c2"
IMAGES = sorted((STORED / "images").glob("*.png"))
N_BEST = read(STORED / "n-best.json")
MODELS = {name: STORED / "storage" / name / "model" for name in ("skeleton", "vlm")}
MODELS |= {name: STORED / "models" / name for name in ("int8", "paragraph")}
TABLES = {"csv": pyarrow.csv.read_csv, "jsonl": pyarrow.json.read_json, "parquet": pq.read_table}

needs_int8 = pytest.mark.skipif(bool(int8_trouble()), reason="this CPU has no int8 kernels")


@pytest.fixture(autouse=True)
def no_ray_or_gpu(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("this needs no Ray"))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # A GPU rounds to bf16.


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working copy. The recipes name their encoders by relative paths."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    return tmp_path / "project"


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def same_command(name):
    return ["shards", "--recipe", f"recipes/{name}.yaml", "--storage", "storage"]


def best_captions(name):
    return [best for best, *_ in N_BEST[name][0]["n_best"]]


# Models


@pytest.mark.parametrize("name", ["skeleton", "paragraph", "vlm"])
def test_a_model_gives_the_same_captions_scores_and_confidences(name):
    captioner = raycap.Captioner.load(MODELS[name], device="cpu")
    for case in N_BEST[name]:
        settings = case["settings"]
        found = captioner.n_best(IMAGES, 2 if settings else 3, **settings)
        rows = [[vars(caption) for caption in captions] for captions in found]
        assert_holds(rows, case["n_best"], str(settings))


@needs_int8
def test_a_model_on_an_int8_encoder_gives_the_same_captions():
    """Another CPU may round an activation to the next integer, which moves the scores."""
    found = raycap.Captioner.load(MODELS["int8"], device="cpu").n_best(IMAGES, 3)
    for (best, *_), expected in zip(found, best_captions("int8"), strict=True):
        assert best.caption == expected["caption"]
        assert best.score == pytest.approx(expected["score"], abs=0.05)


def cached_features(name):
    """The cache's features of IMAGES, in one row."""
    identity = read(MODELS[name] / "encoder/encoder.json")["identity"]
    cached = pq.read_table(STORED / "storage/cache/features" / f"v1-{identity}").to_pylist()
    features = {row["key"]: row["features"] for row in cached}
    keys = {row["image"]: row["key"] for row in pq.read_table(STORED / "captioned").to_pylist()}
    joined = b"".join(features[keys[f"images/{image.name}"]] for image in IMAGES)
    return np.frombuffer(joined, np.float16).astype(float)


@pytest.mark.parametrize("name", ["skeleton", "vlm", pytest.param("int8", marks=needs_int8)])
def test_an_encoder_has_the_same_identity_and_features(name):
    encoder = ModelFolder(Location.of(MODELS[name])).load_encoder().to_inference("cpu")
    assert encoder.identity() == read(MODELS[name] / "encoder/encoder.json")["identity"]
    found = encoder.encode([encoder.transform(image.read_bytes()) for image in IMAGES]).ravel()
    error = np.abs(found - cached_features(name)).mean()
    if name == "int8":  # Nearer to the stored int8 features than to the same weights' floats.
        assert error < np.abs(found - cached_features("skeleton")).mean() / 2
    else:
        assert error < 1e-3


# The cache and the runs


@pytest.mark.parametrize("name", MODELS)
def test_a_new_run_takes_the_cached_encoder_but_no_feature(project, name, monkeypatch):
    """Those features are of unconverted colours, and of 16-bit images as flat black."""

    def stop(work, _):
        assert not any(job.files.features.exists() for job in work.jobs)
        raise InterruptedError

    monkeypatch.setattr("raycap.stages.prepare.stage.prepare", stop)
    before = stamps(project / "storage/cache")
    with pytest.raises(InterruptedError):
        cli("prepare", *same_command(name), "--name", "new")
    assert stamps(project / "storage/cache") == before


@pytest.mark.parametrize("name", ["skeleton", "vlm"])
def test_a_finished_run_repeats_no_stage(project, name):
    before = stamps(project / "storage")
    result = raycap.run("shards", recipe=f"recipes/{name}.yaml", storage="storage")
    assert result.scores == read(STORED / "storage" / name / "scores.json")
    after = stamps(project / "storage")
    written = {file.name for file in after if after[file] != before.get(file)}
    # The report is not stored, and the card and the dials' ranges come with it.
    reports = {"report.html", "README.md", "dials.json"}
    assert written <= {"config.yaml", "run.json", "problems.json"} | reports


# Delivered captions


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_resumes_and_is_read_back(project, kind):
    table, expected = project / f"table.{kind}", best_captions("skeleton")
    before = TABLES[kind](table).to_pylist()
    n_best = [] if kind == "csv" else ["--n-best", 2]

    printed = cli("caption", "storage/skeleton", "images", "--out", table, *n_best)

    assert [image.name in printed for image in IMAGES] == [False, False, True]
    rows = TABLES[kind](table).to_pylist()
    assert_holds(rows[:2], before)
    assert [row["image"] for row in rows] == [f"images/{image.name}" for image in IMAGES]
    cli("deliver", table, "--sidecar", "txt")
    sidecars = sorted((project / "images").glob("*.txt"))
    assert [file.read_text().strip() for file in sidecars] == [row["caption"] for row in rows]
    assert rows[2]["caption"] == expected[2]["caption"]


def fingerprint(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def test_a_folder_of_captions_of_shards_is_recognised_as_complete(project):
    shards, out, names = project / "shards", project / "captioned", []
    # A result's name holds a hash of its shard's path, so name each as that release would here.
    for split in ("train", "val", "test"):
        old, new = (
            fingerprint(f"{at}/{split}/000000.tar")[:8] for at in ("/srv/v1/shards", shards)
        )
        [file] = out.glob(f"*-{old}-*.parquet")
        names.append(file.rename(out / file.name.replace(old, new)).name)
    record = read(out / "_captions.json") | {"parts": fingerprint(names)}
    (out / "_captions.json").write_text(json.dumps(record))
    before = stamps(out)

    assert cli("caption-shards", "storage/skeleton", shards, "--out", out).startswith("48 captions")

    assert stamps(out) == before
