"""A cross-entropy step never makes the host wait for the device.

Without a GPU the meta device stands in. It takes a GPU's branches, and has no values to read.
"""

import contextlib
import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raycap.models.devices import to_device
from raycap.training import loop, optimization
from raycap.training.feed import phase_batches, read_locally
from tests.datasets import photo_training, plan_of, prepared_index, small_config
from tests.gpu.test_cuda import NO_GPU
from tests.models.vlm.tiny import SIZE, saved

aten = torch.ops.aten
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_READS = aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2


class Waits(TorchDispatchMode):
    """Lists the operators that read from the device, or copy to it from pageable memory."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if _waits(func.overloadpacket, args, kwargs or {}):
            self.found.append(f"{func} in {[x.name for x in traceback.extract_stack()[-6:]]}")
        return func(*args, **kwargs or {})


class VisibleCopies(TorchFunctionMode):
    """These two functions would copy to the device behind the dispatcher's back."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.tensor and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1]).to(args[0])
        return func(*args, **kwargs)


def _waits(operator, args, kwargs):
    if operator in _READS:
        return not args[0].is_cpu
    if operator in _INDEXING and not args[0].is_cpu:
        indices = [x for x in tree_leaves(args[1]) if x is not None and x.ndim]
        return any(x.is_cpu or x.dtype == torch.bool for x in indices)
    if operator is aten._to_copy:
        source, target = args[0].device, kwargs.get("device", args[0].device)
    elif operator is aten.copy_ and args[1].ndim:
        source, target = args[1].device, args[0].device
    else:
        return False
    is_pinned = any(frame.f_code is to_device.__code__ for frame, _ in traceback.walk_stack(None))
    return source.type != target.type and not (source.type == "cpu" and is_pinned)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request, monkeypatch):
    if request.param == "meta":  # It has neither autocast nor fused optimisers.
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
        for name, kind in optimization._OPTIMIZERS.items():
            unfused = lambda *args, fused, kind=kind: kind(*args)  # noqa: E731
            monkeypatch.setitem(optimization._OPTIMIZERS, name, unfused)
    return torch.device(request.param)


def waits_in_steps(plan, device):
    """Of the last phase: a step, and the same again in micro-batches, which finds cached maps."""
    number = len(plan.args.phases) - 1
    trainer = loop.PhaseTrainer(plan, number, device, None)
    model, state = trainer.model.train(), trainer.state
    model.on_epoch_begin(trainer.phase, 1)
    epochs = phase_batches(plan, number, state, 4, model, trainer.encoder, read_locally)
    [batch, *_] = next(epochs)
    inputs = to_device(batch.features, device)
    with VisibleCopies(), Waits() as waits:
        for trainer.step.micro_batches in (1, 2):
            trainer._step(batch, inputs)
    assert len(trainer.unread) == 2
    return waits.found


TRICKS = {"epochs": 2, "average": 1, "scheduled_sampling": 0.9, "label_smoothing": 0.1}
POST_WORD = {"name": "last", "trains": ["attributes"], "post_word": True, "optimizer": "adagrad"}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("paper", {"model.attention": None, "train.phases": [{"optimizer": "adagrad"}]}),
        ("paper", {"train.phases": [{}, POST_WORD]}),
        ("default", {"model.deep_output": True, "train.phases": [TRICKS]}),
        ("default", {"model.attention": None}),
        ("default", {"model.sequence": "transformer"}),
        ("default", {"model.level": "paragraph"}),
    ],
    ids=str,
)
def test_a_step_on_cached_features_never_waits(tmp_path, monkeypatch, device, recipe, settings):
    index = prepared_index(tmp_path, paragraphs="model.level" in settings)
    plan = plan_of(small_config(recipe, **settings | {"model.dropout": 0.3}), index, tmp_path)
    monkeypatch.setattr(type(plan), "model_before", type(plan).new_model)  # Nothing has trained.
    assert waits_in_steps(plan, device) == []


@pytest.mark.parametrize(
    "trains", [["skeleton", "attributes"], ["skeleton", "attributes", "encoder"]]
)
def test_a_live_step_never_waits(tmp_path, device, trains):
    plan = photo_training(tmp_path, {"train.phases": [{"features": "live", "trains": trains}]})
    assert waits_in_steps(plan, device) == []


def test_a_step_of_a_vlm_on_the_fast_path_never_waits(tmp_path, device):
    plan = photo_training(tmp_path, {"model.name": str(saved("qwen")), "encoder.size": SIZE}, "vlm")
    assert waits_in_steps(plan, device) == []


def test_the_count_finds_reads_and_pageable_copies(device):
    with VisibleCopies(), Waits() as waits:
        there = torch.tensor([1.0, 2.0], device=device)
        there[torch.tensor([0])]
        with contextlib.suppress(RuntimeError):
            there.sum().item()
    assert len(waits.found) == 3
