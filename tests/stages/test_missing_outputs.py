"""Repeating `run` after a part of a finished run was taken away."""

import json
import shutil

import pytest

import raycap
from raycap.models.folder import ModelFolder
from raycap.runtime import Cluster
from raycap.storage import Location
from tests.stored_runs import enter_project, n_best, read, stamps


class StageBegan(Exception):
    pass


def began(*_, **__):
    raise StageBegan


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "start", began)
    return enter_project(tmp_path, monkeypatch, "finished")


def repeat(run):
    return raycap.run("shards", recipe=run / "config.yaml", storage=run.parent, name=run.name)


def test_a_model_that_was_moved_away_comes_back_tuned_and_with_its_card(run, tmp_path):
    repeat(run)
    moved, scores = (run / "model").rename(tmp_path / "moved"), read(run / "scores.json")
    assert repeat(run).scores == scores
    decodings = [ModelFolder.find(Location.of(folder)).decoding() for folder in (run, moved)]
    assert decodings[0] == decodings[1]
    assert n_best(run) == n_best(moved) and (run / "model/README.md").is_file()


def test_settings_that_were_edited_in_the_model_stay(run):
    edited = read(run / "model/decoding.json") | {"skeleton_gamma": 1.25}
    (run / "model/decoding.json").write_text(json.dumps(edited))
    before = stamps(run / "model")
    with pytest.raises(StageBegan):  # To score them.
        repeat(run)
    assert stamps(run / "model") == before


def test_a_model_that_is_trained_again_inherits_no_tuning_and_no_scores(run):
    for folder in ("model", "checkpoints"):
        shutil.rmtree(run / folder)
    with pytest.raises(StageBegan):
        repeat(run)
    assert not (run / "scores.json").exists() and not (run / "tune").exists()


@pytest.mark.parametrize("name", ["captions-test.json", "scores-by-image.json"])
def test_a_lost_file_of_the_scores_is_made_again(run, name):
    (run / name).unlink()
    with pytest.raises(StageBegan):
        repeat(run)
