"""`default` from the user's side: what leaves the choice open, what is printed, and what is kept.

Tiny random models in folders of the same names stand for the two SmolVLMs.
"""

import json
from types import SimpleNamespace

import pytest
import ray
import yaml

import raycap
from raycap.config import ResourceConfig
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.recipes import load_config, recipe_names
from raycap.runs import RunFolder
from raycap.runtime.pools import Capacity, Nodes
from raycap.stages import candidates, choice
from raycap.stages.pipeline import run_stages
from raycap.stages.settings import settings_for
from raycap.storage import Location
from tests.datasets import image_bytes, write_table
from tests.models.vlm.tiny import saved
from tests.test_stored_86151c2 import MODELS, STORED

PRETRAINED, FROM_SCRATCH = {"vlm-500m", "vlm"}, {"best", "large", "fast"}
GERMAN = "Ein kleiner Hund läuft mit einem Ball über die Wiese."


@pytest.fixture
def run(tmp_path):
    return RunFolder(Location.of(tmp_path / "runs/default"))


@pytest.fixture
def models(tmp_path, monkeypatch):
    """Makes those recipes' models available, on a machine whose memory is enough for any."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(candidates, "_USABLE_MEMORY", 100)

    def provide(*recipes):
        folders = [tmp_path / load_config(recipe).model.name for recipe in recipes]
        for folder in folders:
            folder.parent.mkdir(exist_ok=True)
            folder.symlink_to(saved("idefics3"))

    return provide


@pytest.mark.parametrize(
    ("settings", "open_to"),
    [
        ({}, PRETRAINED | FROM_SCRATCH),
        ({"seed": 1, "train.phases.0.epochs": 3, "data.val": 5}, PRETRAINED | FROM_SCRATCH),
        ({"model.level": "paragraph"}, PRETRAINED | {"best", "fast"}),
        ({"model.family": "vlm"}, PRETRAINED),
        ({"model": {"prompt": "Describe it."}}, PRETRAINED),
        ({"decode.max_tokens": 20}, PRETRAINED),
        ({"model.family": "skeleton_key"}, FROM_SCRATCH),
        ({"text.skeleton_threshold": 2}, FROM_SCRATCH),
        ({"train.phases.1.epochs": 2}, {"best", "large"}),
    ],
)
def test_the_candidates_are_those_that_read_the_users_settings(run, settings, open_to):
    found = settings_for(run, "default", settings).candidates
    assert found == {recipe: load_config(recipe, settings) for recipe in open_to}


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ({"model.hidden": 64}, "basic"),
        ({"encoder": {"name": "timm/resnet18"}}, "basic"),
        ({"train.phases": [{"epochs": 1}]}, "basic"),
        ({"search.space.model.dropout": [0.1, 0.2]}, "basic"),
        ({"model.name": "owner/other"}, "vlm"),
        ({"model.processor.do_image_splitting": True}, "vlm"),
        ({"model.family": "vlm", "model.dropout": 0.1}, "vlm"),
        ({"search.space.model.rank": [4, 8]}, "vlm"),
    ],
)
def test_a_setting_of_one_model_decides(run, capsys, settings, recipe):
    found = settings_for(run, "default", settings)
    assert not found.candidates and f"builds on the recipe `{recipe}`" in capsys.readouterr().err
    assert (found.recipe, found.config) == (recipe, load_config(recipe, settings))


def test_a_mistake_is_named_in_the_family_that_was_meant(run):
    with pytest.raises(RaycapError, match="Did you mean 'rank'"):
        settings_for(run, "default", {"model.name": "owner/other", "model.rnak": 4})


def test_the_model_to_start_from_decides(run):
    config = settings_for(run, "default", {"train.start_from": str(MODELS["vlm"])}).config
    assert config.model.name == ModelFolder(Location.of(MODELS["vlm"])).config().name
    assert config.train.phases == load_config("vlm").train.phases


@pytest.mark.parametrize("text", ["extends: default\nseed: 1", "seed: 1"])
def test_a_users_recipe_never_chooses(run, tmp_path, text):
    (file := tmp_path / "default.yaml").write_text(text)
    found = settings_for(run, str(file), {})
    assert not found.candidates and found.config == load_config("basic", {"seed": 1})


@pytest.mark.parametrize(
    ("available", "caption", "recipe", "reason"),
    [
        (PRETRAINED, "A dog runs.", "vlm-500m", "For 32 training images on"),
        (["vlm"], "A dog runs.", "vlm", "`vlm-500m` has a model that is not on this machine"),
        ([], "A dog runs.", "best", "cannot be downloaded"),
        (PRETRAINED, GERMAN, "best", "do not look English"),
    ],
)
def test_a_dry_run_shows_the_choice_and_plans_for_it(
    models, cli, tmp_path, available, caption, recipe, reason
):
    models(*available)
    data = write_table(tmp_path / "data", 40, captions=lambda _: [caption])
    status, printed, messages = cli("run", data, "--dry-run")
    assert status == 0 and not (tmp_path / "runs").exists(), messages
    plan, named = yaml.safe_load(printed), cli("run", data, "--dry-run", "--recipe", recipe)[1]
    assert plan["choice"]["recipe"] == recipe and reason in plan["choice"]["reason"]
    assert plan["config"]["model"] == yaml.safe_load(named)["config"]["model"]
    assert plan["plan"]["shards"] == yaml.safe_load(named)["plan"]["shards"]


def test_without_any_model_a_run_stops_and_says_what_to_fetch(models, cli, tmp_path):
    status, _, messages = cli("run", write_table(tmp_path / "data", 20))
    assert status == 1 and "cannot be downloaded" in messages and "raycap fetch" in messages


def test_without_a_network_the_encoder_of_basic_is_enough(models, cli, tmp_path):
    (encoder := tmp_path / load_config("basic").encoder.name).parent.mkdir()
    encoder.symlink_to(STORED / "tiny-dinov2")
    status, printed, messages = cli("run", write_table(tmp_path / "data", 20), "--dry-run")
    assert status == 0, messages
    plan = yaml.safe_load(printed)
    assert plan["config"]["encoder"] == load_config("basic").encoder.model_dump()
    assert plan["choice"]["recipe"] == "basic"
    assert "raycap fetch default" in plan["choice"]["alternative"]


def test_a_cluster_is_judged_by_the_nodes_that_it_may_get(tmp_path):
    def hardware(*workers, gpu=None):
        capacity = Capacity((Nodes(0, memory=10**9), *workers), grows=True)
        resources = ResourceConfig(gpu=gpu)
        cluster = SimpleNamespace(capacity=lambda: capacity, started=True, resources=resources)
        found = choice._hardware(cluster, Location.of(tmp_path))
        return found.cores, found.gpus, found.memory

    cpus, gpus = Nodes(16, count=4, memory=40 << 30), Nodes(4, gpus=1, count=2)
    assert hardware(cpus) == (64, 0, 40 << 30)
    assert hardware(cpus, gpus) == (64, 2, 16 << 30)
    assert hardware(cpus, gpus, gpu=False)[:2] == (64, 0)


def test_a_run_keeps_its_choice_through_its_stages(shared_ray, models, run, capsys):
    """The data is a Ray Dataset with a row for each caption, so its rows outnumber its images."""
    models("vlm")
    rows = [
        {"key": str(n), "image": image_bytes((12 * n, 9, 200)), "caption": text}
        for n in range(20)
        for text in ("A dog runs .", "A man 's dog .")
    ]
    data, given = ray.data.from_items(rows, override_num_blocks=1), {"evaluate.java": False}
    run_stages(data, settings_for(run, "default", given), run, "prepare")
    record = json.loads(run.record.read_bytes())
    assert record["recipe"] == "vlm" and "For 16 training images" in record["choice"]["reason"]
    assert record["choice"]["reason"] in capsys.readouterr().err

    models("vlm-500m")
    result = raycap.run(data, storage=run.place.parent.path, settings=given)
    messages = capsys.readouterr().err
    assert "raycap chose" not in messages and "keeps the settings" not in messages
    assert ModelFolder(Location.of(result.model)).config().name == load_config("vlm").model.name
    assert json.loads(run.record.read_bytes())["choice"] == record["choice"]
    assert settings_for(run, "default", {}, overwrite=True).candidates


def test_each_recipe_is_listed_in_a_line(cli):
    lines = cli("recipes")[1].splitlines()
    assert sorted(line.split()[0] for line in lines) == recipe_names()
    assert lines[0].startswith("default ")
    assert all(line.endswith(".") and len(line) <= 100 for line in lines)
