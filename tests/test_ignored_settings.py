"""Settings without effect. Which they are is checked against what models and the loop do."""

import pytest
import torch
import yaml
from typer.testing import CliRunner

import raycap
from raycap.cli import app
from raycap.config import Phase
from raycap.data.loader import Batch
from raycap.models.base import model_class
from raycap.recipes import changed, load_config, recipe_names
from raycap.runs import RunFolder
from raycap.stages.settings import settings_for
from raycap.storage import Location
from raycap.training import TrainerState
from raycap.training.optimization import LRSchedule
from tests.datasets import prepared_index, small_config, write_table
from tests.stored_runs import enter_project, same_command

OTHER_VALUES = {
    "model.layers": 3,
    "model.heads": 2,
    "model.projection": 8,
    "model.positions": True,
    "model.embedding": 8,
    "model.tie_embeddings": True,
    "model.hidden": 16,
    "model.attention": 4,
    "model.image_input": "state",
    "model.deep_output": True,
    "model.attribute_hidden": 8,
    "model.attribute_state": "previous",
    "text.attribute_threshold": 1000,
}
KINDS = [{}, {"decoder": "flat"}, {"sequence": "transformer"}, {"attention": None}]


@pytest.fixture
def warnings(capsys, tmp_path):
    def of(recipe="default", settings=None):
        settings_for(RunFolder(Location.of(tmp_path / "run")), str(recipe), settings or {})
        return capsys.readouterr().err.splitlines()

    return of


@pytest.mark.parametrize("kind", [*KINDS, {"level": "paragraph"}])
def test_a_model_setting_is_called_ignored_exactly_if_the_loss_stays_the_same(tmp_path, kind):
    index = prepared_index(tmp_path, paragraphs="level" in kind)
    rows = index.blocks("train")[0].read()

    def losses(config):
        torch.manual_seed(0)
        model = model_class(config.model).from_data(config.model, config.text, index).eval()
        batch = Batch(rows.features, model.collator(30)(rows.captions))
        return [x.item() for x, _ in model(batch, torch.tensor(rows.features)).values()]

    config = small_config(**{f"model.{name}": value for name, value in kind.items()})
    same = {
        k for k, x in OTHER_VALUES.items() if losses(changed(config, {k: x}, "")) == losses(config)
    }
    assert same == config.ignored_settings().keys() & OTHER_VALUES.keys()


@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize("given", [{}, {"cosine": True}, {"decay": 1}])
def test_a_schedule_setting_is_called_ignored_exactly_if_the_rates_stay_the_same(given, epochs):
    def rates(**changes):
        schedule = LRSchedule(Phase(epochs=epochs, **given | changes), steps=2)
        stalled = {"CIDEr": 0, "validation_loss": 1}
        states = (TrainerState(epoch=n, history=[stalled] * n) for n in range(epochs))
        return [schedule.factor(state, 1) for state in states]

    pairs = {"decay": (0.5, 0.9), "halve_on_plateau": (False, True)}
    pairs |= {} if "cosine" in given else {"decay_patience": (1, 2)}
    same = {k for k, (one, other) in pairs.items() if rates(**{k: one}) == rates(**{k: other})}
    assert same == Phase(epochs=epochs, **given).ignored_settings().keys() & pairs.keys()


@pytest.mark.parametrize(
    ("recipe", "name", "value"),
    [
        ("basic", "model.layers", 2),  # The default, but it may be meant as a deeper LSTM.
        ("default", "train.phases.0.samples", 3),
        ("default", "train.phases.0.encoder_learning_rate", 0.1),
        ("default", "train.phases.0.topic_weight", 2),
        ("default", "decode.stop_threshold", 0.2),
        ("basic", "decode.prompt", "Hello"),
        ("default", "tune.words_within", 2),
        ("default", "search.trials", 3),
        ("flat", "tune.attribute_gamma", [1]),
        ("coco-flat", "train.phases.3.learning_rate", 0.1),
        ("post-word", "train.phases.1.scheduled_sampling", 0.1),
        ("demo", "evaluate.time_limit", 5),
        ("vlm", "train.phases.0.decay", 0.5),
        ("vlm", "train.phases.0.word_weight", 2),
        ("vlm", "encoder.name", "timm/resnet18"),
        ("vlm", "text.skeleton_threshold", 1),
        ("vlm", "decode.attribute_beam", 3),
    ],
)
def test_each_gets_one_warning(warnings, recipe, name, value):
    [line] = warnings(recipe, {name: value})
    assert line.startswith(f"Warning: {name} has no effect, as ")


def test_settings_that_count_and_raycaps_own_recipes_get_none(warnings):
    assert not [line for recipe in recipe_names() for line in warnings(recipe)]
    assert not warnings("basic", {"model": {"sequence": "transformer", "layers": 3}})
    assert not warnings("best", {"train.phases.1.samples": 3, "train.phases.0.decay": 0.5})
    assert not warnings("vlm", {"encoder.size": 64, "decode.max_tokens": 9, "model.rank": 4})


def test_a_users_recipes_count_unless_their_phases_are_replaced(warnings, tmp_path):
    phases = [{"cosine": True, "decay": 0.5}]
    (tmp_path / "base.yaml").write_text(yaml.safe_dump({"train": {"phases": phases}}))
    (mine := tmp_path / "mine.yaml").write_text("extends: base.yaml\nmodel: {layers: 3, heads: 2}")
    decay, layers = warnings(mine)
    assert "train.phases.0.decay has" in decay and "model.layers, model.heads have" in layers
    assert warnings(mine, {"train.phases": [{"cosine": True}]}) == [layers]
    stored = {"format_version": 2} | load_config(str(mine)).model_dump()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    assert sorted(warnings(tmp_path / "config.yaml")) == [layers, decay]


def test_in_a_search_a_setting_counts_if_any_trial_reads_it(warnings):
    either = {"search.space": {"model.sequence": ["lstm", "transformer"]}}
    assert not warnings("basic", either | {"model.layers": 3})
    assert "model.layers has" in warnings("basic", {"search.space.model.layers": [1, 2]})[0]
    assert "for each trial" in warnings("basic", either | {"model.sequence": "lstm"})[0]


def test_the_command_and_python_warn_before_they_read_the_data(tmp_path, capsys):
    command = [
        "train",
        str(tmp_path / "none"),
        "--storage",
        str(tmp_path),
        "--set",
        "model.heads=2",
    ]
    assert "model.heads has no effect" in CliRunner().invoke(app, command).stderr
    with pytest.raises(raycap.RaycapError):
        raycap.run(tmp_path / "none", storage=tmp_path, settings={"model.heads": 2})
    assert "model.heads has no effect" in capsys.readouterr().err


def test_the_data_can_leave_a_setting_without_effect(tmp_path, monkeypatch):
    def warned(*command):
        flags = ["--set", "data.shard_size=8", "--set", "data.val=3", "--set", "data.test=3"]
        result = CliRunner().invoke(app, [*map(str, command), *flags])
        return [line.split()[1] for line in result.stderr.splitlines() if "no effect" in line]

    run = enter_project(tmp_path, monkeypatch, "finished")
    assert {"data.shard_size", "data.val", "data.test"} <= set(warned("run", *same_command(run)))
    table = write_table(tmp_path / "table", 20, split=lambda n: "val" if n < 3 else "train")
    assert warned("run", table, "--dry-run", "--set", "encoder.name=tiny-dinov2") == ["data.val"]
