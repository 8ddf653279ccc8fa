"""Damaged weights and edited descriptions, in both families: one message, and no wrong caption."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from raycap import Captioner, RaycapError
from raycap.cli.tools import export
from raycap.config import DecodeConfig
from raycap.models.folder import ModelFolder
from raycap.runs.loading import find_model
from raycap.storage import Location
from tests.datasets import image_bytes, plan_of, prepared_index, small_config
from tests.models.vlm.tiny import build
from tests.served import tiny_model
from tests.stored_runs import PROJECT
from tests.training.runner import Killed, run

FAMILIES = ["timm", "transformers", "vlm"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The stored models have no checksums. Saved again, they get them."""
    root = tmp_path_factory.mktemp("saved")
    stored = tiny_model("sentence", root / "old"), PROJECT / "storage/transformer/model"
    timm, transformers = (ModelFolder(Location.of(place)) for place in stored)
    timm.load_encoder().save(new := Location.of(root / "encoder"))
    encoder, vlm = build("qwen")
    parts = [
        (timm.load_model(), new),
        (transformers.load_model(), transformers.encoder),
        (vlm, Location.of(encoder.backbone.folder)),
    ]
    for name, (model, encoder) in zip(FAMILIES, parts, strict=True):
        ModelFolder(Location.of(root / name)).save(model, encoder, DecodeConfig(skeleton_beam=1))
    return root


@pytest.fixture(params=FAMILIES)
def model(request, saved, tmp_path):
    return shutil.copytree(saved / request.param, tmp_path / request.param)


def caption(model):
    return Captioner.load(model, device="cpu").caption(image_bytes())


def zero_second_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    return content


def edit(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def test_every_weights_file_is_refused_by_its_checksum(model):
    whole, files = caption(model), list(model.rglob("*.safetensors"))
    assert len(files) == 2
    for file in files:
        content = zero_second_half(file)
        with pytest.raises(RaycapError, match=f"^{file}: damaged weights .*checksum"):
            caption(model)
        if model.name == "vlm":
            with pytest.raises(RaycapError, match=f"^{file}: damaged weights"):
                export(str(model), str(model.parent / "out"))
        file.write_bytes(content)
    for file in ("model.json", "encoder/encoder.json"):
        edit(model / file, lambda content: content.pop("sha256"))
    assert caption(model) == whole


def test_a_description_without_one_of_its_keys_gives_one_message(model):
    # These only inform, or stand for something when they are absent.
    optional = {"raycap", "sha256"}
    for file in (model / "model.json", model / "encoder/encoder.json"):
        whole = json.loads(file.read_text())
        lacking = [{k: x for k, x in whole.items() if k != key} for key in whole.keys() - optional]
        config = whole.get("config", {})
        for key in config:
            lacking.append(whole | {"config": {k: x for k, x in config.items() if k != key}})
        for content in lacking:
            file.write_text(json.dumps(content))
            with pytest.raises(RaycapError, match=rf"\A{model}\S*: [^\n]*\Z"):
                caption(model)
        file.write_text(json.dumps(whole))


@pytest.mark.parametrize("value", [None, "text", -1, [], [0, 0], {"a": 1}])
def test_a_value_of_the_wrong_kind_gives_no_traceback(model, value):
    for file in (model / "model.json", model / "encoder/encoder.json"):
        whole = json.loads(file.read_text())
        for key in whole.keys() & {
            "shape",
            "mean",
            "std",
            "config",
            "model",
            "dtype",
            "max_tokens",
        }:
            file.write_text(json.dumps(whole | {key: value}))
            with pytest.raises(RaycapError):
                caption(model)
        file.write_text(json.dumps(whole))


@pytest.mark.parametrize(
    ("name", "file", "section", "change"),
    [
        ("timm", "model.json", "model", {"hidden": 3000}),
        ("timm", "model.json", "model", {"embedding": 10**12}),
        ("transformers", "model.json", "model", {"layers": 2000}),
        ("transformers", "model.json", None, {"shape": [4, 10**6]}),
        ("vlm", "model.json", "model", {"rank": 1024}),
        ("timm", "encoder/encoder.json", "config", {"name": "timm/resnet50"}),
        ("timm", "encoder/encoder.json", "config", {"grid": 1}),
        ("transformers", "encoder/config.json", None, {"num_hidden_layers": 2}),
    ],
)
def test_an_edited_size_is_refused_before_its_weights_are_made(
    saved, tmp_path, monkeypatch, name, file, section, change
):
    model, filled = shutil.copytree(saved / name, tmp_path / name), []
    edit(model / file, lambda content: content.get(section, content).update(change))

    def counted(tensor, *_, **__):
        filled.append(tensor.numel())
        return tensor

    for method in ("uniform_", "normal_"):  # Memory counts once it is written to.
        monkeypatch.setattr(torch.Tensor, method, counted)
    with pytest.raises(RaycapError, match=rf"\A{model}\S*: [^\n]*\Z"):
        caption(model)
    assert sum(filled) <= sum(file.stat().st_size for file in model.rglob("*.safetensors"))


def test_a_damaged_checkpoint_is_neither_resumed_nor_exported(tmp_path):
    settings = {"train.phases": [{"epochs": 2}], "resources.checkpoint_seconds": 0}
    training = plan_of(small_config(**settings), prepared_index(tmp_path), tmp_path / "run")
    with pytest.raises(Killed):
        run(training, kill_after=12)
    for pattern, use in {"epoch-*": run, "best-*": type(training).best_model}.items():
        [file] = Path(training.folder.path).glob(f"joint/{pattern}")
        zero_second_half(file)
        with pytest.raises(RaycapError, match=f"^{file}: damaged weights"):
            use(training)


def test_a_prompt_that_a_run_ignored_does_not_spoil_its_model(saved, tmp_path):
    model = shutil.copytree(saved / "timm", tmp_path / "model")
    whole, folder = caption(model), find_model(model)
    folder.save_decoding(folder.decoding().updated(prompt="Hello"))
    assert caption(model) == whole
