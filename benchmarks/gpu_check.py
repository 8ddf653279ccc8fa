"""Check CUDA against the CPU, and time the recipe `large` at its real sizes.

It needs no Ray, no data and no download: weights are random, and pixels and captions generated.
Each timing runs for a fixed time. A part that fails does not stop the others.

Usage: python -m benchmarks.gpu_check [--device cuda] [--seconds 10] [--batch 1024]
"""

import argparse
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed import large_step
from benchmarks.speed.large_step import PHASE, PaddedDecoder, new_batch, new_model, padded_step
from benchmarks.speed.timing import seconds
from raycap.data.loader import Batch
from raycap.models.devices import cuda_trouble, to_device
from raycap.models.skeleton_key.model import SkeletonKeyModel
from raycap.models.vision.grid_encoder import GridEncoder
from raycap.recipes import load_config
from raycap.training.step import StepResult, TrainModule, TrainStep

CPU = torch.device("cpu")
BF16 = 0.05  # The relative error allowed with eight bits of mantissa.
VISION_TOWER: dict[str, int] = {}  # transformers' defaults are those of SigLIP 2 base at 224 px.
_COMPARED_IMAGES = 16
_STEPS_BETWEEN_READS = 10


class Skipped(Exception):
    """This machine cannot run that part."""


@dataclass(frozen=True)
class Check:
    """Each public method is a part. It returns what it found, or raises."""

    device: torch.device
    seconds: float
    batch: int

    def gradients(self) -> str:
        """Those of `large`, and of the same sizes with attention, each weight by itself."""
        errors = {}
        for attention in (None, 128):
            ours, theirs = (_gradients(device, attention) for device in (self.device, CPU))
            for name, wanted in theirs.items():
                errors[name, attention] = float((ours[name] - wanted).norm() / wanted.norm())
        # Rounding weighs most on attention's gradients, which are sums that nearly cancel.
        wrong = {name: error for name, error in errors.items() if not error < 4 * BF16}
        assert not wrong, f"these differ from the CPU's: {wrong}"
        return f"they differ from the CPU's by at most {max(errors.values()):.2%}"

    def updates(self) -> str:
        ours, theirs = (_losses(device) for device in (self.device, CPU))
        np.testing.assert_allclose(ours, theirs, rtol=BF16)
        assert ours[-1] < ours[0], "the loss does not fall"
        return f"losses {np.round(ours, 3)}, and on the CPU {np.round(theirs, 3)}"

    def waits(self) -> str:
        self._require_gpu()
        for attention in (None, 128):
            model = new_model(self.device, attention=attention)
            step, batch = _new_step(model), new_batch(model, self.batch)
            _take(step, batch)
            torch.cuda.set_sync_debug_mode("error")
            try:
                _take(step, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return "none in a step, with or without attention"

    def short_memory(self) -> str:
        """With room for half of a step's activations, it must cut the batch and find the same."""
        self._require_gpu()
        model = new_model(self.device, dropout=0.0)
        step, batch = _new_step(model), new_batch(model, 4 * self.batch)
        torch.cuda.reset_peak_memory_stats()
        [whole] = StepResult.read([_take(step, batch, rate=0)])
        room = (torch.cuda.memory_allocated() + torch.cuda.max_memory_allocated()) / 2
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(room / total)
        try:
            [cut] = StepResult.read([_take(step, batch, rate=0)])
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert cut.micro_batches > [1], "the memory did not run out"
        np.testing.assert_allclose(cut.sums, whole.sums, rtol=BF16)
        np.testing.assert_allclose(cut.gradient_norm, whole.gradient_norm, rtol=BF16)
        return f"the same gradient in {cut.micro_batches[0]} micro-batches, in {room / 1e9:.1f} GB"

    def encoding(self) -> str:
        if not importlib.util.find_spec("transformers"):
            raise Skipped("transformers is not installed")
        from transformers import SiglipVisionConfig

        with tempfile.TemporaryDirectory() as folder:
            SiglipVisionConfig.from_dict(VISION_TOWER).save_pretrained(folder)
            untrained = {"encoder.name": folder, "encoder.pretrained": False, "encoder.bf16": False}
            encoder = GridEncoder.from_config(load_config("large", untrained).encoder)
        shape = max(self.batch // 4, 2), *encoder.blank.shape[1:]
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        theirs = encoder.encode(pixels[:2]).astype(float)
        ours = encoder.to_inference(self.device).encode(pixels[:2]).astype(float)
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        assert error < BF16, f"features differ from the CPU's by {error:.2%}"
        rate = self._rate(lambda: encoder.encode(pixels), len(pixels))
        return f"{rate} in batches of {len(pixels)}; {error:.2%} from the CPU's features"

    def training(self) -> str:
        model = new_model(self.device)
        rate = self._train(model)
        padded = padded_step(PaddedDecoder(model), new_batch(model, self.batch))
        baseline = self._rate(padded, self.batch)
        return f"{rate} in batches of {self.batch}; a padded step {baseline}"

    def decoding(self) -> str:
        """After some training, so that captions end where real ones would."""
        model, settings = new_model(self.device), load_config("large").decode.updated(plain=True)
        self._train(model)
        features = new_batch(model.eval(), self.batch).features
        rate = self._rate(lambda: model.generate_best(features, settings), len(features))
        ours = model.generate_best(features[:_COMPARED_IMAGES], settings)
        theirs = model.to(CPU).eval().generate_best(features[:_COMPARED_IMAGES], settings)
        # Rounding may swap captions that are nearly level, and with them their attributes.
        errors = [abs(a.score / b.score - 1) for a, b in zip(ours, theirs, strict=True)]
        assert statistics.median(errors) < BF16, f"scores differ from the CPU's by {errors}"
        same = sum(a.text == b.text for a, b in zip(ours, theirs, strict=True))
        words = statistics.fmean(len(caption.parts.words()) for caption in ours)
        return f"{rate}, of {words:.1f} words; {same} of {len(ours)} captions are the CPU's"

    def _train(self, model: SkeletonKeyModel) -> str:
        step = _new_step(model)
        batches = itertools.cycle([new_batch(model, self.batch, seed) for seed in range(8)])

        def steps() -> None:
            rows = [_take(step, next(batches)) for _ in range(_STEPS_BETWEEN_READS)]
            assert all(result.is_finite for result in StepResult.read(rows)), "a loss is NaN"

        return self._rate(steps, _STEPS_BETWEEN_READS * self.batch)

    def _rate(self, work: Callable[[], object], images: int) -> str:
        work()
        deadline, times = time.monotonic() + self.seconds, [seconds(work, self.device)]
        while time.monotonic() < deadline:
            times.append(seconds(work, self.device))
        return f"{images / statistics.median(times):,.0f} images/s"

    def _require_gpu(self) -> None:
        if self.device.type != "cuda":
            raise Skipped("it needs a GPU")


PARTS = "gradients", "updates", "waits", "encoding", "training", "decoding", "short_memory"


def _new_step(model: SkeletonKeyModel) -> TrainStep:
    return TrainStep(TrainModule(model, None), PHASE)


def _take(step: TrainStep, batch: Batch, rate: float = 1.0) -> Tensor:
    return step(batch, to_device(batch.features, step.device), 0, rate, None)


def _gradients(device: torch.device, attention: int | None) -> dict[str, Tensor]:
    model, found = new_model(device, attention=attention, dropout=0.0), {}
    step = _new_step(model)

    def record(*_: object) -> None:
        for name, weights in model.named_parameters():
            if weights.grad is not None and weights.grad.any():
                found[name] = weights.grad.to(CPU, copy=True)

    step.optimizer.register_step_pre_hook(record)
    _take(step, new_batch(model, _COMPARED_IMAGES))
    return found


def _losses(device: torch.device) -> np.ndarray:
    model = new_model(device, dropout=0.0)
    step = large_step.our_step(model, new_batch(model, _COMPARED_IMAGES))
    return np.array([step() for _ in range(4)])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--seconds", type=float, default=10, help="of each timing")
    parser.add_argument("--batch", type=int, default=1024, help="images of a training step")
    asked = parser.parse_args(arguments)
    if asked.device == "cuda" and (trouble := cuda_trouble()):
        parser.error(f"torch cannot use a GPU: {trouble}.")
    name = torch.cuda.get_device_name() if asked.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}", flush=True)
    check, failures = Check(torch.device(asked.device), asked.seconds, asked.batch), 0
    for part in PARTS:
        try:
            outcome = getattr(check, part)()
        except Skipped as cause:
            outcome = f"skipped, as {cause}"
        except Exception:
            outcome, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"{part}: {outcome}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
