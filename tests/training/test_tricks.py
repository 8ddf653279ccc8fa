"""Weight averaging, schedules, smoothing, scheduled sampling, tied embeddings, and the pace."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch

from raycap.config import DecodeConfig, Phase
from raycap.data.loader import Batch
from raycap.migrations import write_stored
from raycap.models.folder import ModelFolder
from raycap.storage import Location
from raycap.training import loop
from raycap.training.checkpoints import TrainerState
from raycap.training.feed import read_locally
from raycap.training.optimization import EMA, LRSchedule, new_optimizer
from tests.datasets import plan_of, prepared_index, small_config
from tests.models.skeleton_key.reference import make_model
from tests.training.runner import Killed, run
from tests.training.test_loop import STEPS, scripted_scores, setup


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"))


def test_the_average_is_validated_and_kept_while_training_goes_its_own_way(
    index, tmp_path, monkeypatch
):
    steps, update = [], EMA.update

    def recording(self, steps_before):
        steps.append(self.weights[0].clone())
        update(self, steps_before)

    monkeypatch.setattr(EMA, "update", recording)
    seen = scripted_scores(monkeypatch, [1, 2, 3, 4] * 2)
    run(averaged := setup(index, tmp_path / "a", [{"epochs": 4, "average": 0.4}]))
    run(plain := setup(index, tmp_path / "b", [{"epochs": 4}]))
    mean = 0
    for number, weights in enumerate(steps):
        mean += max(1 / (0.4 * STEPS), 10 / (10 + number)) * (weights - mean)
    torch.testing.assert_close(next(averaged.best_model().decoder.parameters()), mean)
    torch.testing.assert_close(averaged.best_model().decoder.state_dict(), seen[3], rtol=0, atol=0)
    torch.testing.assert_close(
        next(plain.best_model().decoder.parameters()), steps[-1], rtol=0, atol=0
    )


@pytest.mark.parametrize("kill_after", [STEPS + 1, 2 * STEPS + 3])
def test_all_of_them_together_resume_exactly(index, tmp_path, kill_after, monkeypatch):
    monkeypatch.setattr(TrainerState, "best_epoch", property(lambda self: len(self.history) - 1))
    phase = {"epochs": 3, "average": 1, "warmup": 1.5, "cosine": True, "label_smoothing": 0.1}
    phase |= {"scheduled_sampling": 0.5}
    more = {"model.dropout": 0.3, "model.tie_embeddings": True}
    whole, broken = (setup(index, tmp_path / name, [phase], **more) for name in "ab")
    run(whole)
    with pytest.raises(Killed):
        run(broken, kill_after)
    run(broken)
    weights = (side.best_model().decoder.state_dict() for side in (broken, whole))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_rate_warms_up_and_then_follows_the_cosine():
    schedule = LRSchedule(Phase(epochs=4, warmup=0.5, cosine=True), steps=10)
    rates = [schedule.factor(TrainerState(epoch=n // 10), n % 10) for n in range(40)]
    cosine = [math.cos(math.pi * n / 80) ** 2 for n in range(40)]
    assert rates == pytest.approx([min((n + 1) / 5, 1) * cosine[n] for n in range(40)])


@pytest.mark.parametrize("sequence", ["lstm", "transformer"])
def test_tied_embeddings_stay_one_tensor_in_a_stored_model(index, tmp_path, sequence):
    tied, model = make_model(index, tie_embeddings=True, sequence=sequence), Location.of(tmp_path)
    write_stored(model / "source" / "encoder.json", {"sha256": {}})
    ModelFolder(model).save(tied.float(), model / "source", DecodeConfig())
    loaded = ModelFolder(model).load_model()
    torch.testing.assert_close(loaded.state_dict(), tied.state_dict())
    assert all(part.output.weight is part.embedding.weight for part in loaded.decoder.children())


def test_scheduled_sampling_feeds_that_share_of_the_models_own_guesses(index, monkeypatch):
    model, rows = make_model(index, decoder="flat"), index.blocks("train")[1].read()
    decoder, batch = model.decoder, Batch(rows.features, model.collator(30)(rows.captions))
    favourite, packings, force = (
        len(decoder.vocabularies["skeleton"]) - 1,
        [],
        decoder.teacher_force,
    )
    decoder.skeleton.output.bias.data[favourite] = 99
    monkeypatch.setattr(decoder, "teacher_force", lambda *x: packings.append(x[-1]) or force(*x))
    phase = Phase(epochs=3, scheduled_sampling=0.8)
    torch.manual_seed(0)
    model.on_epoch_begin(phase, 1)  # Half-way.
    model.train()(batch, batch.features)
    plain, mixed = packings
    changed = mixed.inputs != plain.inputs
    assert torch.equal(mixed.targets, plain.targets)
    assert set(mixed.inputs[changed].tolist()) == {favourite}
    assert changed[plain.time > 0].float().mean() == pytest.approx(0.4, abs=0.12)
    model.eval()(batch, batch.features)
    model.on_epoch_begin(phase, 0)
    model.train()(batch, batch.features)
    assert [torch.equal(one.inputs, plain.inputs) for one in packings[2:]] == [True, True]


def test_the_speed_tells_waiting_from_working(index, tmp_path, monkeypatch):
    clock, speeds, prefetched = SimpleNamespace(now=0), [], loop.prefetched

    def wait_a_second(batches, device):
        for ready in prefetched(batches, device):
            clock.now += 1
            yield ready

    def work_three_seconds(*_):
        clock.now += 3

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(loop, "prefetched", wait_a_second)
    callback = SimpleNamespace(
        on_step_end=work_three_seconds, on_epoch_end=lambda phase, state, x: speeds.append(x)
    )
    config = small_config(**{"train.batch_size": 8, "train.phases": [{"epochs": 1}]})
    plan = plan_of(config, index, Location.of(tmp_path))
    loop.train(plan, range(1), torch.device("cpu"), read_locally, callback)
    assert speeds == [{"images_per_second": index.size("train") / clock.now, "waiting": 0.25}]


def test_the_prefetch_thread_starts_on_its_ranks_gpu(monkeypatch):
    chosen, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "Stream", lambda given: SimpleNamespace(device=given))
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda x: chosen.append((x, threading.get_ident()))
    )
    assert list(loop.prefetched(iter([]), device)) == []
    assert [(x, thread == threading.get_ident()) for x, thread in chosen] == [(device, False)]


@pytest.mark.parametrize(
    ("name", "device", "fused"),
    [("adagrad", "cuda", None), ("adam", "cuda", True), ("adagrad", "cpu", True)],
)
def test_an_optimizer_is_fused_or_left_to_choose_foreach(name, device, fused):
    groups = [[torch.nn.Parameter(torch.zeros(1))]]
    optimizer = new_optimizer(Phase(optimizer=name), groups, torch.device(device))
    assert optimizer.defaults["fused"] is fused and optimizer.defaults["foreach"] is None
