"""`--estimate`. Its arithmetic runs on a scripted clock, and no test asserts a real time."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from raycap.data.cache import NodeCache
from raycap.data.shards import Shard
from raycap.recipes import load_config
from raycap.runtime import ActorStep, Pool
from raycap.runtime.pools import Capacity, Nodes
from raycap.stages.estimate import prepare, stages, train
from raycap.storage import Location
from raycap.training import loop
from raycap.training.feed import read_locally
from tests.datasets import (
    TINY_RUN,
    as_flags,
    photo_training,
    plain_samples,
    plan_of,
    prepared_index,
    small_config,
    write_tar,
)
from tests.models.vlm.tiny import SIZE, saved

ONE_CPU = Pool(1, 1, 0, 1)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (prepare, train, loop):
        monkeypatch.setattr(module, "time", clock)
    return clock


def files_in(folder):
    files = (x for x in Path(folder).rglob("*") if x.is_file() and not x.name.endswith(".lock"))
    return {file: file.read_bytes() for file in files}


def estimate(cli, command, data, storage, *flags):
    flags = "--storage", storage, "--estimate", *as_flags(TINY_RUN), *flags
    status, out, messages = cli(command, data, *flags)
    assert status == 0, messages
    return yaml.safe_load(out)


def test_a_new_run_is_estimated_and_leaves_only_its_encoder(shared_ray, scenes, cli, tmp_path):
    found = estimate(cli, "run", scenes, tmp_path, "--set", "resources.workers=2")
    assert list(found["estimate"]) == ["ingest", "prepare", "train", "tune", "evaluate"]
    for stage in found["estimate"].values():
        assert stage["seconds"] > 0 and stage["limited_by"] in {*stages._REMEDIES, "start-up"}
    assert found["plan"]["images"] == 60 and found["plan"]["train"] == "2 CPU workers"
    kept = {file.relative_to(tmp_path).parts[:2] for file in files_in(tmp_path)}
    assert kept == {("cache", "encoders")}


def test_cached_and_finished_work_counts_as_none(finished, scenes, cli):
    storage = Path(finished.path).parent
    before = files_in(storage)
    again = estimate(cli, "run", scenes, storage)["estimate"]
    assert [stage["seconds"] for stage in again.values()] == [0] * 5
    replaced = estimate(cli, "train", scenes, storage, "--overwrite")["estimate"]
    assert [stage["seconds"] > 0 for stage in replaced.values()] == [False, False, True]
    assert files_in(storage) == before


@pytest.mark.parametrize("seconds_an_image", [0.001, 0.05, 2.0])
def test_any_encoder_is_timed_in_seconds_and_without_its_warm_up(clock, seconds_an_image):
    def build():
        warm_up = iter([30])
        return lambda job: clock.sleep(next(warm_up, 0) + seconds_an_image * job.shard.samples)

    actor = prepare.Stopwatch(build)
    sizes = [4, 8, 16, 32, 64, *[128] * 100]
    trips = [actor(prepare._Trip(SimpleNamespace(shard=Shard(None, samples=n)))) for n in sizes]
    calls = [call for trip in trips for call in trip.calls]
    assert prepare._seconds_an_image(calls) == pytest.approx(seconds_an_image)
    assert clock.now - calls[0].end <= 16


def test_overlapping_calls_count_once_and_waiting_for_the_parser_does_not():
    overlapping = [prepare._Call("a", 10, start, start + 2) for start in range(9)]
    assert prepare._seconds_an_image(overlapping) == pytest.approx(0.1)
    starved = [prepare._Call("a", 10, start, start + 1) for start in range(0, 90, 10)]
    assert prepare._seconds_an_image(starved) == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("reading", "decoding", "cause", "seconds"),
    [(0.1, 0.2, "the encoder", 1), (0.1, 0.8, "decoding images", 1), (3, 0.2, "reading", 3)],
)
def test_the_slowest_part_of_encoding_is_named(
    clock, tmp_path, monkeypatch, reading, decoding, cause, seconds
):
    shard = Shard(Location.of(write_tar(tmp_path / "0.tar", plain_samples("abcd"))))
    read_heads = prepare.read_heads
    monkeypatch.setattr(prepare, "read_heads", lambda x: clock.sleep(4 * reading) or read_heads(x))
    causes = prepare._causes(1.0, shard, lambda _: clock.sleep(decoding), ActorStep(list, ONE_CPU))
    summary = stages.summarize({name: 1000 * x for name, x in causes.items()})
    assert summary["limited_by"] == cause
    assert summary["seconds"] == pytest.approx(1000 * seconds, abs=1)


def repeated_plan(tmp_path, sizes):
    config = small_config("default", **{"train.batch_size": 8, "train.phases.0.epochs": 1})
    data = train.RepeatedIndex(**vars(prepared_index(tmp_path / "cache")), sizes=sizes)
    return config, plan_of(config, data, tmp_path / "checkpoints")


def test_short_epochs_give_the_time_of_a_whole_one(clock, tmp_path, monkeypatch):
    _, plan = repeated_plan(tmp_path, {"train": 80_000, "val": 500})
    step, validate = loop.PhaseTrainer._step, loop.validate

    def slow_step(self, *arguments):
        clock.sleep(0.5 if self.state.total_steps else 7)
        return step(self, *arguments)

    def slow_validation(model, shares, *arguments):
        shares = list(shares)
        clock.sleep(0.1 * sum(len(some.parsed) for some in shares))
        return validate(model, shares, *arguments)

    monkeypatch.setattr(loop.PhaseTrainer, "_step", slow_step)
    monkeypatch.setattr(loop, "validate", slow_validation)
    monkeypatch.setattr(train, "ray_feed", lambda _: read_locally)
    set_up, epoch = train._time_phase(plan, 0, torch.device("cpu"), ONE_CPU)
    assert set_up == 7 and clock.now < 40
    wanted = {"the step": 5000, "validation": 50, "the feed": 0, "exchanging gradients": 0}
    assert epoch == pytest.approx(wanted)


def test_a_vlm_is_timed_through_training_export_and_decoding(tmp_path, monkeypatch):
    settings = {"model.name": str(saved("qwen")), "encoder.size": SIZE, "decode.max_tokens": 2}
    settings |= {"train.phases.0.epochs": 1, "train.batch_size": 2}
    plan = photo_training(tmp_path, settings, "vlm")
    data = train.RepeatedIndex(**vars(plan.data), sizes={"train": 6, "val": 2})
    config = load_config("vlm", settings)
    grids = train.tuning_grids(config, train.fixed_lengths(config, []))
    monkeypatch.setattr(train, "ray_feed", lambda _: read_locally)
    monkeypatch.setattr(train, "node_cache", lambda: nullcontext(NodeCache.new()))
    monkeypatch.setattr(train, "run_workers", lambda _, pool, folder, work, post: work(post))
    monkeypatch.setenv("RAYCAP_NODE_CACHE", str(tmp_path / "node"))
    times = train.time_training(replace(plan, data=data), range(1), ONE_CPU, None, grids[:1])
    assert min(times.epochs[0]["validation"], times.trial, times.caption, times.export) > 0


@pytest.mark.parametrize("end_bias", [-8, 8])
def test_an_untrained_model_searches_as_far_as_the_captions_go(tmp_path, end_bias):
    config, plan = repeated_plan(tmp_path, {"train": 8})
    samples = plan.data.blocks("train")[0].read()
    captions = [caption for some in samples.captions for caption in some]
    lengths = train.fixed_lengths(config, captions)
    model = plan.new_model(0).eval()
    model.decoder.skeleton.output.bias.data[0] += end_bias
    written = model.generate_best(samples.features, config.decode.updated(**lengths))
    assert {len(x.parts.skeleton) for x in written} == {lengths["skeleton_words"]}
    assert lengths["skeleton_words"] <= 2 + max(len(x.parts.skeleton) for x in captions)


def test_a_stopped_phase_counts_from_its_checkpoint_and_fine_tuning_encodes_again(tmp_path):
    _, plan = repeated_plan(tmp_path, {"train": 80})
    tuning = {"name": "b", "epochs": 4, "features": "live", "trains": ["skeleton", "encoder"]}
    config = small_config("flat", train={"batch_size": 8, "phases": [{"name": "a"}, tuning]})
    plan = replace(plan, args=config.training)
    for name, position in {"a": {"finished": True}, "b": {"epoch": 1, "step": 5}}.items():
        (plan.folder / name / "state.json").write_json({"format_version": 1, "position": position})
    run = SimpleNamespace(resumes=True, survey=None, config=config)
    times = train.TrainTimes(20, 0, {0: 1, 1: 2}, {0: {"the step": 1000}, 1: {"the step": 100}})
    prepared = prepare.PrepareTimes(5, 900, {"the encoder": 60}, 3)
    left = stages._Estimator(run, None, None)._round(plan, range(2), times, prepared)
    assert left == {"the step": 250, "the encoder": 60, "indexing": 3, "start-up": 27}


def test_a_search_counts_the_epochs_that_asha_lets_its_trials_train():
    space = {"space": {"model.dropout": {"uniform": [0, 0.5]}}, "trials": 9}
    config, epoch = small_config(search=space), {"the step": 10, "exchanging gradients": 4}
    seconds = stages._search(config, [epoch] * 8, Capacity((Nodes(8, 2),)), Pool(2, 0, 1, 4))
    # Nine trials train 2 epochs and three 4 more, on two GPUs. One trains the last 2 alone.
    assert seconds == {"the step": 20 * (9 * 2 / 2 + 3 * 4 / 2 + 2)}
