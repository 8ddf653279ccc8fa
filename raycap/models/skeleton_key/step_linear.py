"""Linear maps inside a time loop, whose weights get their gradient in one product after it.

Autograd would make a gradient of the weights' full size at every step, and add them all up.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class StepLinear:
    """Call t gives terms[t] + Σ x W^T, with one input x for each of `weights`.

    `terms` [tokens, out] is split into steps by `sizes`. Every step must be taken.
    """

    def __init__(self, terms: Tensor, sizes: list[int], weights: Sequence[Tensor]) -> None:
        self._inputs: list[list[Tensor]] = [[] for _ in weights]
        self._terms = iter(_WeightGradients.apply(terms, self._inputs, *weights).split(sizes))
        self._weights = [weight.detach().to(terms.dtype).T for weight in weights]

    def __call__(self, *inputs: Tensor) -> Tensor:
        total = next(self._terms)
        for x, weight, seen in zip(inputs, self._weights, self._inputs, strict=True):
            seen.append(x.detach())
            total = torch.addmm(total, x, weight)
        return total


class _WeightGradients(torch.autograd.Function):
    """The identity on the terms. Their gradient is that of the sums, which is all that W needs."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, inputs: list[list[Tensor]], *weights: Tensor) -> Tensor:
        ctx.inputs = inputs  # The loop has yet to fill these lists.
        return terms

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        by_weight = (
            gradient.T @ torch.cat(steps).to(gradient.dtype) if needed else None
            for steps, needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        )
        return gradient, None, *by_weight
