"""Each family's training step, decoding and resume on CUDA, against the CPU's. None needs Ray.

Each test also runs with the CPU on both sides, which keeps it in order where there is no GPU.
"""

import numpy as np
import pytest
import torch

from raycap.config import DecodeConfig
from raycap.models.devices import cuda_trouble
from raycap.training import loop
from raycap.training.feed import read_locally
from tests.datasets import photo_training
from tests.models.vlm.tiny import SIZE, saved
from tests.training.runner import Killed

CPU = torch.device("cpu")
NO_GPU = pytest.mark.skipif(bool(cuda_trouble()), reason="torch can use no GPU here")
BF16 = 0.05  # A GPU computes with eight bits of mantissa.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["skeleton_key", "vlm"])
def new_plan(request, tmp_path):
    def make(name, **phase):
        settings = {"train.phases": [{"epochs": 2, "learning_rate": 0.01} | phase]}
        if request.param == "skeleton_key":
            return photo_training(tmp_path / name, settings)
        settings |= {"model.name": str(saved("qwen", sharpness=8)), "model.dropout": 0.0}
        settings |= {"encoder.size": SIZE, "decode.max_tokens": 6}
        return photo_training(tmp_path / name, settings, "vlm")

    return make


class Steps(list):
    def __init__(self, kill_after):
        self.kill_after = kill_after

    def on_step_end(self, phase, state, values):
        self.append(values)
        if len(self) == self.kill_after:
            raise Killed

    def on_epoch_end(self, phase, state, speed):
        pass


def train(plan, device, kill_after=None):
    steps = Steps(kill_after)
    try:
        loop.train(plan, range(1), device, read_locally, steps)
    except Killed:
        assert kill_after
    return steps


def losses(steps):
    return [x for values in steps for name, x in values.items() if name.endswith("_loss")]


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
def test_training_steps_have_the_cpus_losses_and_gradient(new_plan, device, optimizer):
    ours = train(new_plan("device", optimizer=optimizer), device, 3)
    theirs = train(new_plan("reference", optimizer=optimizer), CPU, 3)
    assert len(losses(ours)) >= 3 and losses(ours) == pytest.approx(losses(theirs), rel=BF16)
    assert ours[0]["gradient_norm"] == pytest.approx(theirs[0]["gradient_norm"], rel=BF16)


def test_encoding_and_beam_search_find_what_the_cpu_finds(new_plan, device):
    train(plan := new_plan("trained"), CPU)
    encoder, settings = plan.encoder_before(0), DecodeConfig(skeleton_beam=3, max_tokens=6)
    pixels = np.random.default_rng(0).integers(256, size=(3, *encoder.blank.shape[1:]), dtype="u1")
    features = encoder.encode(pixels)
    found = encoder.to_inference(device).encode(pixels)
    np.testing.assert_allclose(found, features, atol=BF16 * np.abs(features).max())
    theirs = plan.best_model().generate(features, settings, 3)
    ours = plan.best_model().to(device).generate(features, settings, 3)
    for captions, reference in zip(ours, theirs, strict=True):
        # Rounding may swap captions that are nearly level.
        assert captions[0].score == pytest.approx(reference[0].score, rel=BF16, abs=BF16)
        assert captions[0].text in [caption.text for caption in reference]


@pytest.mark.parametrize("ends_on_cpu", [False, True])
def test_a_resumed_run_goes_on_as_an_unbroken_one(new_plan, device, ends_on_cpu):
    unbroken, plan = train(new_plan("unbroken"), device), new_plan("broken")
    resumed = train(plan, device, 2) + train(plan, CPU if ends_on_cpu else device)
    assert len(resumed) == len(unbroken) == 6
    assert losses(resumed) == pytest.approx(losses(unbroken), rel=BF16 if ends_on_cpu else 0.01)
