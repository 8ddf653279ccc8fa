"""The optimiser, its learning rate, and the moving average of the weights.

The rate is a pure function of the trainer's state, so that it resumes exactly.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from raycap.config import Phase
from raycap.runs.checkpoints import TrainerState

_OPTIMIZERS: dict[str, Any] = {"adam": optim.Adam, "adagrad": optim.Adagrad, "sgd": optim.SGD}
# Early on, the average reaches back over a tenth of the steps, so that it forgets its start.
_EARLY_RATE = 10


def new_optimizer(phase: Phase, groups: list[list[Any]], device: torch.device) -> optim.Optimizer:
    # Fused Adagrad has no CUDA kernel in the older torch releases that raycap supports.
    # False, unlike None, would also turn off `foreach`.
    fused = None if phase.optimizer == "adagrad" and device.type == "cuda" else True
    listed = [{"params": group} for group in groups]
    return _OPTIMIZERS[phase.optimizer](listed, phase.learning_rate, fused=fused)


@dataclass(frozen=True)
class LRSchedule:
    phase: Phase
    steps: int  # In an epoch.

    def factor(self, state: TrainerState, step: int) -> float:
        """What multiplies the learning rates at that step of the current epoch."""
        phase, epochs = self.phase, state.epoch + step / self.steps
        warmed = min((epochs + 1 / self.steps) / phase.warmup, 1) if phase.warmup else 1
        if phase.cosine:
            decayed = (1 + math.cos(math.pi * epochs / phase.epochs)) / 2
        elif phase.decay_patience:
            decayed = phase.decay ** state.count_stalls(phase.decay_patience)
        else:
            decayed = phase.decay**state.epoch
        if phase.halve_on_plateau and state.has_plateaued:
            decayed /= 2
        return warmed * decayed


class EMA:
    """An exponential moving average of the weights that learn."""

    def __init__(self, weights: list[Tensor], horizon: float) -> None:
        """`horizon` is in steps."""
        self.weights: list[Tensor] = [tensor.detach() for tensor in weights]
        self.means = [tensor.clone() for tensor in self.weights]
        self.horizon = max(horizon, 1)

    def update(self, steps_before: int) -> None:
        rate = max(1 / self.horizon, _EARLY_RATE / (_EARLY_RATE + steps_before))
        torch._foreach_lerp_(self.means, self.weights, rate)


@contextlib.contextmanager
def averaged(ema: EMA | None) -> Iterator[None]:
    """Inside, the model has the average for its weights."""
    if ema is None:
        yield
        return
    current = [tensor.clone() for tensor in ema.weights]
    torch._foreach_copy_(ema.weights, ema.means)
    try:
        yield
    finally:
        torch._foreach_copy_(ema.weights, current)
