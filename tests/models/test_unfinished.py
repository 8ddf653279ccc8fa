"""Captioning with a run that is still training."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

from raycap import Captioner, RaycapError
from raycap.cli import app
from raycap.cli.serve import _checked_model
from raycap.models.folder import ModelFolder
from raycap.models.vlm.encoder import VLMEncoder
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.runs.checkpoints import CheckpointFiles
from raycap.runs.loading import find_model, is_downloaded, load_model
from raycap.stages.prepare.stage import publish_encoder
from raycap.storage import Location
from raycap.training import TrainerState
from raycap.training.step import TrainModule
from tests.datasets import TINY_RUN, image_bytes, photo_training, plan_of, prepared_index
from tests.models.vlm.tiny import SIZE, saved
from tests.stored_runs import IMAGES, PROJECT, enter_project, n_best, stamps
from tests.training.runner import Killed, run


def stored_plan(place):
    folder = RunFolder(Location.of(place))
    return plan_of(folder.load_config(), folder.load_index(), folder.checkpoints)


@pytest.mark.parametrize(
    ("name", "phase"),
    [("stopped-joint", 0), ("stopped-frozen", 1), ("stopped-transformer", 0)],
)
def test_a_stopped_run_captions_as_its_best_epoch_does(tmp_path, monkeypatch, capsys, name, phase):
    place = enter_project(tmp_path, monkeypatch, name)
    plan, before = stored_plan(place), stamps(place.parent)
    expected, last = ModelFolder(Location.of(tmp_path / "expected")), plan.args.phases[phase]
    expected.save(plan.new_model(phase, last), plan.data.encoder, plan.args.decode)
    with RunFolder(Location.of(place)).locked():
        assert n_best(place) == n_best(place / "model") == n_best(expected.place.path)
    [note] = capsys.readouterr().err.splitlines()
    assert f"best epoch so far: epoch 1 of phase '{last.name}'" in note
    assert stamps(place.parent) == before and is_downloaded(str(place))


def test_the_command_and_the_server_take_it_too(tmp_path, monkeypatch):
    place = enter_project(tmp_path, monkeypatch, "stopped-joint")
    result = CliRunner().invoke(app, ["caption", str(place), *map(str, IMAGES)])
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, len(IMAGES))
    assert "best epoch so far" in result.stderr
    assert _checked_model(str(place), None)[0] == str(place)


def test_caption_warns_of_a_flag_that_the_model_does_not_read(tmp_path, monkeypatch):
    command = [
        "caption",
        str(enter_project(tmp_path, monkeypatch, "stopped-joint")),
        str(IMAGES[0]),
    ]
    result = CliRunner().invoke(app, [*command, "--max-tokens", "9", "--skeleton-gamma", "1"])
    assert result.exit_code == 0 and "Warning: max_tokens has no effect" in result.stderr


@pytest.mark.parametrize(
    ("lost", "message"),
    [("stopped-joint/checkpoints", "no epoch has ended"), ("cache", "Repeat the `raycap run`")],
)
def test_without_an_epoch_or_its_vocabulary_it_says_which(tmp_path, monkeypatch, lost, message):
    place = enter_project(tmp_path, monkeypatch, "stopped-joint")
    shutil.rmtree(place.parent / lost)
    with pytest.raises(RaycapError, match=message):
        Captioner.load(place)


def claimed(storage, config, index):
    folder = RunFolder(Location.of(storage / "run"))
    index.save(folder.cache)
    folder.claim(config, "data", index.key, None, overwrite=False)
    return folder


def test_it_follows_the_run_and_has_the_encoder_as_fine_tuned_so_far(tmp_path):
    live = {"trains": ["skeleton", "encoder"], "features": "live", "epochs": 1}
    settings = {"train.phases": [{"name": "first", "trains": ["skeleton"], "epochs": 1}, live]}
    settings["train.phases"].append({"name": "last", "trains": ["attributes"]})
    made = photo_training(tmp_path / "cache", settings)
    config = load_config("default", TINY_RUN | settings | {"train.batch_size": 4})
    folder = claimed(tmp_path, config, made.data)
    training = plan_of(config, made.data, folder.checkpoints, shards=made.shards)
    with pytest.raises(Killed):
        run(training, kill_after=4)
    early = load_model(folder.place.path, "cpu")
    assert early.encoder.identity() == made.data.encoder.name
    assert early.tuned.attribute_words == 0  # Their decoder has not trained yet.
    run(training)
    tuned = load_model(folder.place.path, "cpu").encoder.identity()
    assert tuned == training.encoder_before(2).identity() != early.encoder.identity()


def test_a_later_phase_that_scores_worse_is_used_only_if_it_is_named(tmp_path, capsys):
    phases = [{"name": "first", "epochs": 1}, {"name": "second", "epochs": 1}]
    config = load_config("default", TINY_RUN | {"train.phases": phases})
    index = photo_training(tmp_path / "cache", {}).data
    folder = claimed(tmp_path, config, index)
    training = plan_of(config, index, folder.checkpoints)
    module = TrainModule(training.new_model(0), None)
    for phase, score in zip(training.args.phases, (0.5, 0.4), strict=True):
        metric = config.train.select_by
        state = TrainerState(metric=metric, epoch=1, history=[{metric: score}], finished=True)
        checkpoints = training.checkpoints(phase)
        checkpoints.save(state, module, torch.optim.SGD(module.parameters()), None)
        checkpoints.wait()
    find_model(folder.place.path)
    assert "phase 'first'" in capsys.readouterr().err
    find_model((folder.checkpoints / "second").path)
    assert "phase 'second'" in capsys.readouterr().err


def test_a_vlm_gets_its_adapters_so_far(tmp_path):
    settings = {"model.name": str(saved("qwen")), "encoder.size": SIZE, "model.rank": 2}
    config, index = load_config("vlm", settings), prepared_index(tmp_path / "cache")
    encoder = VLMEncoder.from_config(config.encoder, config.model)
    index.encoder = publish_encoder(encoder, Location.of(tmp_path / "cache"))
    folder = claimed(tmp_path, config, index)
    training = plan_of(config, index, folder.checkpoints)
    module = TrainModule(model := training.new_model(0), None)
    for weights in module.parameter_groups()[0]:
        torch.nn.init.normal_(weights, std=0.1)
    state = TrainerState(epoch=1, history=[{"CIDEr": 0.5}])
    optimizer = torch.optim.SGD(module.parameters())
    checkpoints = training.checkpoints(config.train.phases[0])
    checkpoints.save(state, module, optimizer, None)
    checkpoints.wait()
    loaded = load_model(folder.place.path, "cpu").model
    torch.testing.assert_close(loaded.trained_state_dict(), model.trained_state_dict())
    assert Captioner.load(folder.place.path).caption(image_bytes(), max_tokens=4)


def test_a_best_epoch_that_is_replaced_while_it_is_read_gives_the_new_one(tmp_path, monkeypatch):
    place = enter_project(tmp_path, monkeypatch, "stopped-joint")
    folder, read = place / "checkpoints/joint", Location.read_bytes

    def read_too_late(file):
        if file.name == "best-epoch-1.safetensors":
            shutil.rmtree(folder)
            shutil.copytree(PROJECT / "storage/finished/checkpoints/joint", folder)
        return read(file)

    monkeypatch.setattr(Location, "read_bytes", read_too_late)
    state, weights = CheckpointFiles(Location.of(folder)).load_best()
    assert state.best_epoch == 1 and weights
