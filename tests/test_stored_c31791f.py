"""What the release at commit c31791f stored opens whole, and its `default` runs never choose."""

import shutil
from pathlib import Path

import pytest

import raycap
from raycap.runs import RunFolder
from raycap.stages.settings import settings_for
from raycap.storage import Location
from tests.stored_runs import assert_holds, read, stamps

STORED = Path(__file__).parent / "stored" / "v2-c31791f"


def test_the_model_gives_the_same_captions_with_their_spaces():
    images = sorted((STORED / "images").iterdir())
    found = raycap.Captioner.load(STORED / "storage/default", device="cpu").n_best(images, 2)
    assert_holds([list(map(vars, x)) for x in found], read(STORED / "n-best.json"))
    assert found[0][0].caption.endswith(" .")


@pytest.mark.parametrize("name", ["default", "best"])
def test_a_finished_run_repeats_no_stage(tmp_path, monkeypatch, name):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("this needs no Ray"))
    monkeypatch.chdir(project := shutil.copytree(STORED, tmp_path / "project"))
    before = stamps(project / "storage")
    result = raycap.run("shards", recipe=name, storage="storage")
    assert result.scores == read(STORED / "storage" / name / "scores.json")
    after = stamps(project / "storage")
    written = {file.name for file in after if after[file] != before.get(file)}
    records = {"config.yaml", "run.json", "shards.json", "problems.json"}
    assert written <= records | {"report.html", "README.md", "dials.json"}


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("default", "default"), ("default", "basic"), ("best", "best"), ("best", "default")],
)
def test_a_stopped_run_keeps_its_settings(name, recipe):
    run = RunFolder(Location.of(STORED / "stopped" / name))
    settings = settings_for(run, recipe, {})
    assert not settings.candidates and settings.config == run.load_config()
    run.refuse_other_settings(settings.config)
