"""The batch, the rates, the decoder and the number of workers follow the job."""

import pytest
import torch

from raycap.config import ResourceConfig
from raycap.errors import RaycapError
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import EncoderDescription
from raycap.recipes import changed, load_config, recipe_names
from raycap.runs import RunFolder
from raycap.runtime.nodes import stated_nodes
from raycap.runtime.parallelism import StepCost, describe_choice, trainers
from raycap.runtime.pools import Capacity, Nodes
from raycap.stages.context import Context
from raycap.stages.settings import choose_for_data, settings_for
from raycap.stages.train import stage
from raycap.stages.train.stage import step_costs
from raycap.storage import Location
from raycap.text.decompose import Decomposition, ParsedCaption
from raycap.training import loop
from tests.datasets import photo_training
from tests.training import runner

STOCK3M = 3_200_000
FEW_WORDS = {"skeleton": {"dog": 900, "on": 800, "the": 700, "with": 600}, "attributes": {"a": 9}}


def chosen(recipe, images, settings=None, words=FEW_WORDS, captions=()):
    config = load_config(recipe, settings)
    changes, reasons = choose_for_data(config, images, words, settings or {}, captions)
    return changed(config, changes, "the data"), reasons


@pytest.mark.parametrize(
    ("images", "batch"),
    [(100, 4), (6000, 32), (16_383, 32), (20_000, 64), (100_000, 256), (STOCK3M, 1024)],
)
def test_the_batch_grows_with_the_data(images, batch):
    config, reasons = chosen("default", images)
    assert config.train.images_per_step(images) == batch
    assert bool(reasons) == (batch > 32)


def test_rates_and_warm_up_grow_with_the_batch():
    before = load_config("stock3m").train.phases
    config, [reason] = chosen("stock3m", STOCK3M)
    for old, new in zip(before, config.train.phases, strict=True):
        assert new.learning_rate == pytest.approx(32**0.5 * old.learning_rate, rel=0.03)
        assert 400 < new.warmup * STOCK3M / 1024 < 600
        assert (new.name, new.trains, new.epochs) == (old.name, old.trains, old.epochs)
    assert config.train.phases[1].encoder_learning_rate == 5.7e-5
    assert "1,024 instead of 32" in reason and "--set train.batch_size=32" in reason


def test_adams_rate_is_capped_and_sgds_grows_linearly():
    assert chosen("default", STOCK3M)[0].train.phases[0].learning_rate == 6e-3
    config, _ = chosen("default", 20_000, {"train.phases.0.optimizer": "sgd"})
    assert config.train.phases[0].learning_rate == 4e-3


@pytest.mark.parametrize("recipe", ["best", "large"])
@pytest.mark.parametrize(("images", "epochs"), [(120_000, [4]), (200_000, [2]), (STOCK3M, [])])
def test_self_critical_training_is_bounded(recipe, images, epochs):
    config, reasons = chosen(recipe, images)
    assert [phase.epochs for phase in config.training.phases[1:]] == epochs
    assert any("self-critical" in reason for reason in reasons) == (epochs != [4])


@pytest.mark.parametrize(
    "settings",
    [
        {"train.phases.1.epochs": 4},
        {"train.phases": [{}, {"name": "reward", "objective": "self_critical"}]},
    ],
)
def test_self_critical_epochs_that_the_user_asked_for_stay(tmp_path, settings):
    new = settings_for(RunFolder(Location.of(tmp_path)), "large", settings)
    changes, _ = choose_for_data(new.config, STOCK3M, FEW_WORDS, new.given)
    assert "train.phases.1.epochs" not in changes


def test_only_a_self_critical_phase_can_be_skipped_and_not_the_only_one():
    with pytest.raises(RaycapError, match="only a self_critical phase can be skipped"):
        load_config("large", {"train.phases.0.epochs": 0})
    alone = {"train.phases": [{"objective": "self_critical", "epochs": 0}]}
    with pytest.raises(RaycapError, match="has 0 epochs"):
        load_config("large", alone | {"train.start_from": "other"})


def test_what_the_user_set_or_searches_stays():
    for settings in ({"train.batch_size": 32}, {"search.space": {"train.batch_size": [8, 16]}}):
        assert chosen("default", STOCK3M, settings) == (load_config("default", settings), [])
    config, _ = chosen("default", STOCK3M, {"train.phases.0.learning_rate": 1e-3})
    assert (config.train.batch_size, config.train.phases[0].learning_rate) == (1024, 1e-3)
    assert chosen("default", STOCK3M, {"train.batch_size": None})[0].train.batch_size == 1024


def test_a_runs_config_as_a_recipe_chooses_as_that_run_did(tmp_path):
    first, again = (RunFolder(Location.of(tmp_path / name)) for name in ("first", "again"))
    settings = {"model.embedding": 100}
    first.claim(load_config("large", settings), "data", "key", None, False, {}, "large")
    repeated = settings_for(again, str(first.config), {})
    words = {"skeleton": {"the": 9_000_000}, "attributes": {"a": 9}}
    changes, _ = choose_for_data(repeated.config, STOCK3M, words, repeated.given)
    assert changed(repeated.config, changes, "") == chosen("large", STOCK3M, settings, words)[0]


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_scales_to_valid_settings_and_leaves_small_data_alone(recipe):
    words = {"skeleton": {f"w{n}": 1 for n in range(5000)}, "attributes": {"a": 9000}}
    assert chosen(recipe, 1000, words=words)[0] == load_config(recipe)
    assert chosen(recipe, STOCK3M)[0].train.batch_size >= 128


def test_the_large_decoder_suits_the_text():
    zipf = {f"w{rank}": 2_000_000 // rank for rank in range(1, 50_000)}
    words = {"skeleton": zipf | {"the": 9_000_000}, "attributes": {"a": 9}}
    small, _ = chosen("large", 1000)
    config, reasons = chosen("large", STOCK3M, {"model.embedding": 100}, words)
    assert (small.model.hidden, config.model.hidden, config.model.embedding) == (512, 1024, 100)
    whole = config.model.vocabularies(config.text, words)["skeleton"].words
    assert 9900 < len(whole) <= 10_000
    assert "hidden" in reasons[0]
    assert chosen("large", STOCK3M, {"train.start_from": "other"}, words)[0].model.hidden == 512


def captions_of(*lengths):
    return [ParsedCaption(Decomposition.flat(["dog"] * n), written="dog " * n) for n in lengths]


def test_limits_on_length_come_from_the_captions():
    config, [reason] = chosen("default", 100, captions=captions_of(*[150] * 99, 400))
    assert (config.train.max_words, config.decode.skeleton_words) == (400, 150)
    assert "skeleton_words" in reason
    assert chosen("default", 100, captions=captions_of(5, 16)) == (load_config(), [])
    config, _ = chosen("default", 100, {"decode.skeleton_words": 9}, captions=captions_of(150))
    assert (config.train.max_words, config.decode.skeleton_words) == (150, 9)
    assert chosen("vlm", 100, captions=captions_of(400))[0].train.max_words == 800
    with pytest.raises(RaycapError, match="1,500 words or more"):
        chosen("default", 100, captions=captions_of(1500))


def test_the_best_phase_is_exported_with_the_encoder_that_it_saw(tmp_path, monkeypatch):
    scores = iter([0.5, 0.4])
    monkeypatch.setattr(loop, "validate", lambda *_: {"CIDEr": next(scores), "validation_loss": 1})
    monkeypatch.setattr(stage, "_fit", lambda context, plan, numbers: runner.run(plan))
    tuning = {"name": "live", "trains": ["skeleton", "attributes", "encoder"], "features": "live"}
    phases = [{"epochs": 1}, tuning | {"epochs": 1}]
    plan = photo_training(tmp_path, {"train.phases": phases, "train.select_by": "CIDEr"})
    run = RunFolder(Location.of(tmp_path / "run"))
    assert stage.train(Context(run, None, None), plan, prepare_with=None) is plan.data
    model = ModelFolder(run.model)
    first = plan.new_model(0, plan.args.phases[0]).trained_state_dict()
    torch.testing.assert_close(model.load_model().trained_state_dict(), first, rtol=0, atol=0)
    assert EncoderDescription.read(model.encoder).identity == plan.data.encoder.name


DECODER = [StepCost(1.5e9, 25_000_000)]
LORA = [StepCost(4e12, 30_000_000)]


@pytest.mark.parametrize(
    ("nodes", "batch", "phases", "workers"),
    [
        (Nodes(8, 1, 8), 32, DECODER, 1),  # The network costs more than all the arithmetic.
        (Nodes(8, 1, 8), 1024, DECODER, 1),
        (Nodes(48, 4), 1024, DECODER, 3),
        (Nodes(192, 8, 1, accelerator="H100"), 1024, DECODER, 1),  # The host limits even one.
        (Nodes(48, 4), 4, LORA, 4),
        (Nodes(48, 8), 4, LORA, 4),  # Others would have no image.
        (Nodes(8, 1, 8), 16, LORA, 8),
        (Nodes(2), 32, [StepCost(2e9, 6_000_000)], 2),
        (Nodes(2), 32, [StepCost(1e6, 10_000)], 1),
    ],
)
def test_a_worker_is_added_only_where_it_makes_the_step_faster(nodes, batch, phases, workers):
    assert trainers(Capacity((nodes,)), ResourceConfig(), batch, phases).size == workers


def test_the_users_number_of_workers_stays_and_an_idle_gpu_is_explained():
    capacity = Capacity((Nodes(8, 1, 8),))
    assert trainers(capacity, ResourceConfig(workers=8), 32, DECODER).size == 8
    assert trainers(capacity, ResourceConfig(min_workers=2), 32, DECODER).size == 2
    assert describe_choice(capacity, ResourceConfig(workers=8), 32, DECODER) is None
    assert "on 8 GPU workers" in describe_choice(capacity, ResourceConfig(), 32, DECODER)


def test_the_kind_of_gpu_is_read_from_rays_resources():
    [nodes] = stated_nodes("[{CPU: 96, GPU: 8, 'accelerator_type:A100-80G': 1, count: 1}]")
    assert nodes.accelerator == "A100-80G"


def test_a_steps_cost_counts_the_encoder_that_learns_and_not_the_frozen_part(tmp_path):
    phases = [
        {"name": "cached"},
        {"name": "live", "trains": ["skeleton", "attributes", "encoder"], "features": "live"},
        {"name": "attributes", "trains": ["attributes"]},
    ]
    plan = photo_training(tmp_path, {"train.phases": phases})
    cached, live, attributes = step_costs(plan, range(3))
    assert attributes.trained_weights < cached.trained_weights < live.trained_weights
    assert cached.flops_an_image < live.flops_an_image
