"""A working copy of the runs in `stored/v1/project`, and comparisons that hold on any CPU."""

import json
import shutil
from pathlib import Path

import pytest

import raycap

V1 = Path(__file__).parent / "stored" / "v1"
PROJECT = V1 / "project"
IMAGES = sorted((V1 / "images").glob("*.png"))


def enter_project(tmp_path, monkeypatch, run):
    """The data, the cache and one run. Alone, it cannot take a finished phase from a sibling."""
    for part in ("shards", "tiny-dinov2", "storage/cache", f"storage/{run}"):
        shutil.copytree(PROJECT / part, tmp_path / part)
    monkeypatch.chdir(tmp_path)  # The runs name their encoder's folder by a relative path.
    return tmp_path / "storage" / run


def same_command(run):
    """The arguments that repeat the run: its config.yaml serves as its recipe."""
    return ["shards", "--recipe", run / "config.yaml", "--storage", run.parent, "--name", run.name]


def read(file):
    return json.loads(file.read_text())


def stamps(folder):
    """Changes when a file is added, removed or written again, even with the same bytes."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def assert_holds(found, stored, where=""):
    """All that is in `stored` is in `found`, which may have more fields. Floats may round."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in found, f"{where}.{key}"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), where
        for number, value in enumerate(stored):
            assert_holds(found[number], value, f"{where}.{number}")
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=1e-3, abs=1e-3), where
    else:
        assert found == stored, where


def n_best(model):
    found = raycap.Captioner.load(model, device="cpu").n_best(IMAGES, 3)
    return [[vars(caption) for caption in captions] for captions in found]
