"""Any cut of a batch, among micro-batches or workers, gives the same update."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from raycap.data.loader import Batch
from raycap.errors import Diverged
from raycap.training import step
from raycap.training.distributed import GradientExchange
from raycap.training.step import StepResult, TrainModule, TrainStep
from tests.datasets import photo_training, plan_of, prepared_index, small_config
from tests.models.vlm.tiny import SIZE, saved
from tests.training.runner import Killed, run

# Adam would hide a gradient's scale. The last batch of 40 images is short.
SGD = {"epochs": 1, "optimizer": "sgd", "learning_rate": 0.5, "clip": 0.4}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"))


def new_plan(index, folder, phase=SGD, **settings):
    config = small_config("default", **{"train.batch_size": 13, "train.phases": [phase]} | settings)
    return plan_of(config, index, folder)


def state_of(plan):
    return plan.checkpoints(plan.args.phases[0]).load_state()


def assert_trained_alike(plan, other, **tolerance):
    weights = (x.best_model().trained_state_dict() for x in (plan, other))
    torch.testing.assert_close(*weights, **tolerance)
    assert state_of(plan).history == [pytest.approx(x, rel=1e-4) for x in state_of(other).history]


def limit_memory(patch, images, after_steps=0):
    """With more images at once, memory runs out late in the backward pass."""
    forward, call, steps = TrainModule.forward, TrainStep.__call__, []

    def run_out(_):
        raise torch.OutOfMemoryError

    def limited(module, batch, inputs):
        if len(inputs) > images and len(steps) > after_steps:
            first = module.parameter_groups()[0][0]
            hook = first.register_hook(lambda x: (hook.remove(), run_out(x)))
        return forward(module, batch, inputs)

    patch.setattr(TrainModule, "forward", limited)
    patch.setattr(TrainStep, "__call__", lambda *args: steps.append(1) or call(*args))
    patch.setattr(TrainStep, "_micro_batches_on_cpu", lambda *_: 1)


def test_the_update_is_that_of_the_clipped_mean_loss(index, tmp_path):
    plan, rows = new_plan(index, tmp_path), index.blocks("train")[0].read()
    ours, plain = plan.new_model(0), plan.new_model(0)
    batch = Batch.of(rows.features, rows.captions, ours.collator(30))
    inputs = torch.tensor(rows.features)
    row = TrainStep(TrainModule(ours, None), plan.args.phases[0], 3)(batch, inputs, 0, 0.2, None)
    totals, tokens = zip(*plain(batch, inputs).values(), strict=True)
    (sum(totals) / sum(tokens)).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), SGD["clip"])
    torch.optim.SGD(plain.parameters(), 0.2 * SGD["learning_rate"]).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert SGD["clip"] < StepResult.read([row])[0].gradient_norm == pytest.approx(norm.item())


def test_a_step_that_runs_out_of_memory_is_repeated_in_parts(index, tmp_path, monkeypatch):
    run(whole := new_plan(index, tmp_path / "whole"))
    limit_memory(monkeypatch, 4, after_steps=1)
    run(cut := new_plan(index, tmp_path / "cut"))
    assert state_of(cut).micro_batches == [4]
    assert_trained_alike(cut, whole)
    limit_memory(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError):
        run(new_plan(index, tmp_path / "none"))


def test_a_resumed_run_keeps_its_cut_and_so_its_dropout(index, tmp_path, monkeypatch):
    settings = {"model.dropout": 0.3, "resources.checkpoint_seconds": 0}
    whole, broken = (new_plan(index, tmp_path / name, **settings) for name in "ab")
    with monkeypatch.context() as patch:
        limit_memory(patch, 4)
        run(whole)
        with pytest.raises(Killed):
            run(broken, 1)
    run(broken)
    assert_trained_alike(broken, whole, rtol=0, atol=0)


def test_a_cpu_holds_only_so_many_activations(index, tmp_path, monkeypatch):
    run(whole := new_plan(index, tmp_path / "whole"))
    monkeypatch.setattr(step, "_CPU_ACTIVATION_BYTES", 150_000)
    run(cut := new_plan(index, tmp_path / "cut"))
    assert state_of(whole).micro_batches == [1] < state_of(cut).micro_batches < [13]
    assert_trained_alike(cut, whole)


def test_losses_are_read_only_for_log_lines_and_at_the_end(index, tmp_path, monkeypatch):
    read, counts = StepResult.read, []
    monkeypatch.setattr(StepResult, "read", lambda rows: counts.append(len(rows)) or read(rows))
    run(new_plan(index, tmp_path, **{"train.batch_size": 3}))
    assert counts == [1, 10, 3]


def test_a_nan_between_log_lines_is_named_by_its_step_and_never_stored(
    index, tmp_path, monkeypatch
):
    call, steps = TrainStep.__call__, []

    def spoiled(self, batch, inputs, *more):
        steps.append(1)
        return call(self, batch, inputs * torch.nan if len(steps) == 4 else inputs, *more)

    monkeypatch.setattr(TrainStep, "__call__", spoiled)
    with pytest.raises(Diverged, match="at step 4 of epoch 1"):
        run(new_plan(index, tmp_path, **{"train.batch_size": 3}))
    assert len(steps) == 11 and not list(tmp_path.rglob("*.safetensors"))


def test_weights_that_overflow_are_never_stored(index, tmp_path):
    phase, settings = {"learning_rate": 1e39}, {"resources.checkpoint_seconds": 0}
    with pytest.raises(Diverged, match=r"at step 1 of epoch 1.*the weights"):
        run(new_plan(index, tmp_path, phase, **settings))
    assert not list(tmp_path.rglob("*.safetensors"))


def _work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if rank:
        limit_memory(pytest.MonkeyPatch(), 1, after_steps=1)
    for plan in pickle.loads((folder / "plans").read_bytes()):
        run(plan)
    weights, gradients = [torch.full((2, 3), 7.0 + rank)], [torch.full((2, 3), 1.001 + rank)]
    GradientExchange(weights, in_bf16=True).sum_(gradients)
    assert weights[0].eq(7).all() and gradients[0].eq(3).all()
    dist.destroy_process_group()


def test_two_workers_train_as_one_even_if_one_runs_out_of_memory(index, tmp_path):
    vlm = {"model.name": str(saved("qwen")), "encoder.size": SIZE, "model.dropout": 0.0}
    vlm |= {"train.phases": [SGD], "decode.max_tokens": 3}
    one, two = (
        [new_plan(index, tmp_path / name), photo_training(tmp_path / name / "vlm", vlm, "vlm")]
        for name in ("one", "two")
    )
    (tmp_path / "plans").write_bytes(pickle.dumps(two))
    torch.multiprocessing.spawn(_work, (tmp_path,), 2)
    for alone, together in zip(one, two, strict=True):
        run(alone)
        assert_trained_alike(together, alone, rtol=1e-4, atol=1e-5)
    assert [state_of(plan).micro_batches for plan in two] == [[1, 8], [1, 2]]
