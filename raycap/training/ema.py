"""An exponential moving average of the weights that learn."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

# Early on, the average reaches back over a tenth of the steps, so that it forgets its start.
_EARLY_RATE = 10


class EMA:
    def __init__(self, weights: list[nn.Parameter], horizon: float) -> None:
        """`horizon` is in steps."""
        self.weights: list[Tensor] = [tensor.detach() for tensor in weights]
        self.means, self.horizon = [tensor.clone() for tensor in self.weights], max(horizon, 1)

    def update(self, steps_before: int) -> None:
        rate = max(1 / self.horizon, _EARLY_RATE / (_EARLY_RATE + steps_before))
        torch._foreach_lerp_(self.means, self.weights, rate)


@contextlib.contextmanager
def averaged(ema: EMA | None) -> Iterator[None]:
    """Inside, the model has the average for its weights."""
    if ema is None:
        yield
        return
    own = [tensor.clone() for tensor in ema.weights]
    torch._foreach_copy_(ema.weights, ema.means)
    try:
        yield
    finally:
        torch._foreach_copy_(ema.weights, own)
