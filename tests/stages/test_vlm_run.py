"""The vlm family through every stage and command, with a tiny random Qwen as its base."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import raycap
from raycap.models.folder import ModelFolder
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.storage import Location
from tests.datasets import image_bytes, plan_of, write_files
from tests.models.vlm.tiny import SIZE, saved
from tests.servers import aws_environment, moto, new_bucket
from tests.training.runner import Killed, run
from tests.web.test_report import Page

TEXTS = {"red": "A red ball, at -10°C!", "blue": "McAvoy's blue dog."}
LORA = {"name": "lora", "epochs": 4, "learning_rate": 0.005, "cosine": True}
REWARD = {"name": "reward", "objective": "self_critical", "learning_rate": 1e-5, "epochs": 1}


def settings():
    return {
        "model": {"name": str(saved("qwen", sharpness=8)), "gradient_checkpointing": True},
        "encoder.size": SIZE,
        "data.shard_size": 64,
        "train.batch_size": 2,
        "train.phases": [LORA, REWARD | {"samples": 2}],
        "tune": {"skeleton_beam": [2], "skeleton_gamma": [0, 0.5], "attribute_gamma": [0, 0.5]},
        "evaluate.java": False,
        "resources": {"workers": 2, "encoders": 1, "parsers": 1},
    }


@pytest.fixture(scope="module")
def tuned(shared_ray, tmp_path_factory):
    files = {}
    for n in range(41):  # 33 train, so the last batch has nothing for the second worker.
        colour = list(TEXTS)[n % 2]
        files |= {f"{n}.png": image_bytes(colour, size=(32 + n, 32)), f"{n}.txt": TEXTS[colour]}
    folder = tmp_path_factory.mktemp("vlm")
    data = write_files(folder / "data", files)
    return raycap.run(data, recipe="vlm", storage=folder, settings=settings())


def test_it_learns_captions_as_they_were_written(tuned, tmp_path, cli):
    assert tuned.scores["before"]["test"]["Bleu_1"] < 0.3
    start = tuned.scores["start"]
    assert start["images"] == 4 and start["score"] < start["trained"] and not start["kept"]
    assert tuned.scores["captions"]["seen_in_training"] == 1
    write_files(tmp_path, {f"{x}.png": image_bytes(x, size=(48, 32)) for x in TEXTS})
    blue, red = map(json.loads, cli("caption", tuned.path, tmp_path, "--json")[1].splitlines())
    assert {"red": red["caption"], "blue": blue["caption"]} == TEXTS
    assert (red["skeleton"][0], red["attributes"][0]) == ("ball", ["a", "red"])
    assert cli("caption", tuned.path, tmp_path, "--attention", tmp_path / "sheets")[0] == 0


def test_checkpoints_hold_only_the_adapters_and_all_must_be_there(tuned, tmp_path):
    files = list(Path(tuned.path, "checkpoints").rglob("*.safetensors"))
    assert len(files) == 2 and all("lora_" in key for file in files for key in load_file(file))
    file = shutil.copytree(tuned.model, tmp_path / "model") / "adapter.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(raycap.RaycapError, match="do not match their checksum"):
        raycap.Captioner.load(file.parent)
    description = json.loads((file.parent / "model.json").read_text())
    (file.parent / "model.json").write_text(json.dumps(description | {"sha256": {}}))
    with pytest.raises(raycap.RaycapError, match="do not belong together"):
        raycap.Captioner.load(file.parent)


def test_tune_searches_both_dials(tuned):
    trials = json.loads(Path(tuned.path, "tune/results.json").read_text())["all"]
    assert len({(row["skeleton_gamma"], row["attribute_gamma"]) for row in trials}) == 4


def test_the_report_shows_the_model_before_and_after(tuned):
    page = Page(Location.of(tuned.path) / "report.html")
    assert {"scores", "gallery", "dials", "training", "search"} <= set(page.sections)
    assert not any(tag.get("class") == "gap" for tag in page.all("p"))
    before = json.loads(Path(tuned.path, "captions-test-before.json").read_text())
    shown = [tag for tag in page.all("p") if tag.get("class") == "before"]
    assert len(before) == 4 and len(shown) == 3 and "On the same images" in page.text
    card = Path(tuned.model, "README.md").read_text()
    assert "LoRA of rank 16" in card and "dinov2" not in card and "LSTM" not in card + page.text


def test_it_resumes_exactly(tuned, tmp_path):
    changes = {"train.batch_size": 16, "resources.checkpoint_seconds": 0, "model.dropout": 0.2}
    changes |= {"train.phases.0.epochs": 1, "decode.max_tokens": 6}
    config = load_config("vlm", settings() | changes)
    index = RunFolder.existing(tuned.path).load_index()
    whole, broken = (plan_of(config, index, tmp_path / name) for name in "ab")
    run(whole)
    for steps in (2, 3):
        with pytest.raises(Killed):
            run(broken, kill_after=steps)
    assert run(broken) == 1
    resumed, unbroken = (plan.best_model().trained_state_dict() for plan in (broken, whole))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    started = replace(whole, start=ModelFolder(Location.of(tuned.model))).model_before(0)
    stored = load_file(Path(tuned.model, "adapter.safetensors"))
    torch.testing.assert_close(started.trained_state_dict(), stored, rtol=0, atol=0)


def test_asha_searches_loras_settings(tuned):
    search = {
        "trials": 2,
        "grace": 3,  # Before that, a random model's scores are noise.
        "space": {"model.rank": [8], "train.phases.0.learning_rate": [1e-6, 0.005]},
    }
    changes = {"search": search, "train.phases": [LORA], "decode.max_tokens": 32}
    storage = Path(tuned.path).parent
    options = {"recipe": "vlm", "name": "search", "settings": settings() | changes}
    found = raycap.run(storage / "data", storage=storage, **options)
    best = json.loads(Path(found.path, "search/results.json").read_text())["best"]
    assert best["settings"]["train.phases.0.learning_rate"] == 0.005
    assert found.scores["start"]["trained"] == best["score"]
    weights = load_file(Path(found.model, "adapter.safetensors"))
    assert {min(tensor.shape) for tensor in weights.values()} == {8}


def test_captions_that_no_parser_knows_get_one_dial(tuned, tmp_path):
    config, index = load_config("vlm", settings()), RunFolder.existing(tuned.path).load_index()
    index.word_counts = {"skeleton": {"ein": 20, "hund": 20, "läuft": 9}, "attributes": {}}
    assert "one dial" in config.model.check_data(config.text, index.word_counts)[0]
    folder = ModelFolder(Location.of(tmp_path / "model"))
    folder.save(plan_of(config, index, tmp_path).new_model(0), index.encoder, config.decode)
    assert list(folder.config().capabilities.dials) == ["skeleton_gamma"]
    [found] = raycap.Captioner.load(folder.place.uri).caption(image_bytes(), max_tokens=9)
    assert found.skeleton and not any(found.attributes)


def test_it_loads_from_s3_and_exports_there(tuned, monkeypatch, cli):
    image = image_bytes("blue", size=(48, 32))
    with moto() as endpoint:
        for name, value in aws_environment(endpoint).items():
            monkeypatch.setenv(name, value)
        bucket = Location.of(new_bucket(endpoint))
        Location.of(tuned.model).copy_folder(bucket / "model")
        assert cli("export", bucket / "model", "--out", bucket / "merged")[0] == 0
        for name in ("model", "merged"):
            [found] = raycap.Captioner.load((bucket / name).uri).caption(image)
            assert found.caption == TEXTS["blue"]


def test_a_model_as_it_is_is_scored_and_captions_shards(tuned, tmp_path, cli):
    data = write_files(tmp_path / "data", {"a.png": image_bytes(), "a.txt": "A red ball."})
    base, prompt = saved("qwen"), ["--prompt", "A dog"]
    [expected] = raycap.Captioner.load(base).caption(image_bytes(), prompt="A dog")
    storage = ["--storage", tmp_path, "--json"]
    _, out, _ = cli("evaluate", base, "--data", data, *storage, *prompt)
    assert json.loads(out)["samples"][0]["caption"] == expected.caption
    [shards] = tmp_path.glob("cache/shards/*.tar")
    assert cli("caption-shards", base, shards, "--out", tmp_path / "out", *prompt)[0] == 0
    assert pq.read_table(tmp_path / "out")["caption"].to_pylist() == [expected.caption]
    assert "add --data" in cli("evaluate", base)[2]


def test_a_full_disk_is_reported_before_any_work(scenes, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(raycap.RaycapError, match=r"the pretrained model needs .* --storage"):
        raycap.run(scenes, recipe="vlm", storage=tmp_path, settings=settings())
    assert not any(file.stat().st_size for file in tmp_path.glob("cache/**/*") if file.is_file())
