"""A run exports the model that it started from unless training beats it. No Ray is started."""

from dataclasses import replace

import pytest
import torch

import raycap
from raycap.errors import EmptyCaption
from raycap.models.folder import ModelFolder
from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.runs.checkpoints import TrainerState
from raycap.runs.loading import beats_start, best_so_far
from raycap.stages import evaluate
from raycap.stages.context import Context
from raycap.stages.report import write_report
from raycap.stages.train import stage, start
from raycap.stages.tune.stage import tune
from raycap.storage import Location
from raycap.training import loop
from tests.datasets import TINY_RUN, InProcess, image_bytes, plan_of
from tests.models.vlm.tiny import saved
from tests.training import runner
from tests.web.test_report import Page
from tests.web.tiny_runs import make_run, prepared, write_data

TWO_PHASES = [{"name": "first", "epochs": 1}, {"name": "second", "epochs": 1}]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("start") / "photos", test_images=3)


@pytest.fixture(scope="module")
def source(data):
    phases = [{"epochs": 8, "patience": 8, "learning_rate": 0.03}]
    return make_run(data, data.parent / "runs", "source", {"train.phases": phases})


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr(stage, "_fit", lambda context, plan, numbers: runner.run(plan))


@pytest.fixture
def passes(monkeypatch):
    """The name of each pass of decoding that an actor makes."""
    names, actors = [], InProcess.actors

    def counted(self, name, *arguments):
        names.append(name)
        return actors(self, name, *arguments)

    monkeypatch.setattr(InProcess, "actors", counted)
    return names


def epochs_score(monkeypatch, *values):
    scores = iter(values)
    names = "CIDEr", "CIDEr+Pairs", "Bleu_1", "Bleu_4", "ROUGE_L", "validation_loss"
    monkeypatch.setattr(loop, "validate", lambda *_: dict.fromkeys(names, next(scores)))


def begin(data, name, recipe, settings):
    run, config = RunFolder(Location.of(data.parent / "runs" / name)), load_config(recipe, settings)
    index, source = prepared(data, config, run), config.train.start_from
    folder = source and ModelFolder.find(Location.of(source))
    run.claim(config, str(data), index.key, folder and folder.checksum(), overwrite=False)
    return Context(run, InProcess(), None), plan_of(config, index, run.checkpoints, start=folder)


def begin_from(source, data, name):
    settings = {"train.start_from": source.place.uri, "train.phases": TWO_PHASES}
    return begin(data, name, "default", TINY_RUN | settings | {"model.decoder": "flat"})


def finish(context, plan):
    config = context.run.load_config()
    index = stage.train(context, plan, None, may_reuse=False)
    if context.run.keeps_start():
        tune(context, config.tune, config.training, index)
    return evaluate.evaluate(context, config.evaluate, index)


def captions(model):
    images = [image_bytes(colour, size=(48, 32)) for colour in ("red", "blue", "green")]
    return [found.caption for found in raycap.Captioner.load(str(model)).caption(images)]


def test_an_untrained_vlm_is_kept_and_writes_what_it_writes_as_it_is(
    data, monkeypatch, passes, cli, tmp_path
):
    base, phases = saved("qwen", sharpness=8), [{"epochs": 1, "learning_rate": 0.05}]
    settings = {"model.name": str(base), "encoder.size": 512, "evaluate.java": False}
    context, plan = begin(data, "vlm", "vlm", settings | {"train.phases": phases})
    epochs_score(monkeypatch, 0.0)
    run, scores = context.run, finish(context, plan)
    assert passes == ["validate-before", "evaluate"]
    assert captions(run.place) == captions(base) != captions(run.checkpoints / "joint")
    assert scores["start"]["kept"] and scores["before"]["test"] == scores["test"]
    assert cli("export", run.place, "--out", tmp_path / "merged")[0] == 0
    page, card = Page(write_report(run)), (run.model / "README.md").read_bytes().decode()
    assert "kept the model that it started from" in page.text
    assert "kept the model that it started from" in card and "adapters in its" not in card
    assert not any(tag.get("class") in ("gap", "before") for tag in page.all("p"))


def test_a_kept_model_has_its_own_words_and_settings_and_is_validated_once(
    source, data, monkeypatch, passes, capsys
):
    context, plan = begin_from(source, data, "kept")
    epochs_score(monkeypatch, -1.0, -2.0)
    start.validate_start(context, plan)
    with pytest.raises(runner.Killed):
        runner.run(plan, kill_after=3)  # In the second phase.
    scores, model = finish(context, plan), ModelFolder(context.run.model)
    assert passes == ["validate-before", "evaluate"]
    assert (scores["start"]["kept"], scores["start"]["trained"]) == (True, -1)
    assert model.decoding() == ModelFolder(source.model).decoding() != plan.args.decode
    assert captions(context.run.place) == captions(source.place)
    assert context.run.test_captions.read_json() == source.test_captions.read_json()
    model.description.remove()
    best_so_far(context.run)
    assert "no clear gain" in capsys.readouterr().err


def test_the_start_is_scored_as_an_epoch_is(source, data):
    context, plan = begin_from(source, data, "terms")
    args = replace(plan.args, train=plan.args.train.model_copy(update={"validation_images": 3}))
    plan = replace(plan, args=args)
    start.validate_start(context, plan)
    model, decoding = plan.starting_model()
    share = loop.validation_share(plan, args, None, 4)
    as_an_epoch = loop.validate(model, share, replace(args, decode=decoding), 4)
    record = context.run.read(context.run.start)
    assert record["images"] == 3 and 0 < record["score"] == as_an_epoch["CIDEr+Pairs"]


def test_a_clear_gain_in_any_phase_is_exported_and_compared(source, data, monkeypatch, passes):
    context, plan = begin_from(source, data, "beaten")
    epochs_score(monkeypatch, 50.0, -1.0)
    scores = finish(context, plan)
    assert passes == ["validate-before", "evaluate", "evaluate-before"]
    assert not scores["start"]["kept"]
    assert scores["before"]["test"] == source.scores.read_json()["test"]
    exported = ModelFolder(context.run.model).load_model().trained_state_dict()
    torch.testing.assert_close(exported, plan.best_model(0).trained_state_dict())


@pytest.mark.parametrize(
    ("images", "rms", "gain", "wins"),
    [(1, 0, 9, False), (3, 0.7, 0.6, False), (3, 0.7, 2, True), (200, 0.7, 0.03, True)],
)
def test_on_a_handful_of_images_only_a_large_gain_wins(images, rms, gain, wins):
    record = {"images": images, "rms": rms, "score": 0.5}
    assert beats_start(TrainerState(history=[{"CIDEr": 0.5 + gain}]), record) == wins


def test_an_empty_caption_stops_the_evaluation_but_only_costs_a_baseline_its_score(
    source, monkeypatch
):
    def write_nothing(self, jobs):
        for job in jobs:
            job.error = EmptyCaption()

    monkeypatch.setattr(evaluate.CaptionEngine, "search", write_nothing)
    model = ModelFolder(source.model)
    arguments = model, source.load_index().blocks("test"), InProcess(), model.decoding()
    with pytest.raises(EmptyCaption, match=r"for \d .*png"):
        evaluate.caption_blocks(*arguments)
    assert [row.caption for row in evaluate.caption_blocks(*arguments, before=True)] == [""] * 3
