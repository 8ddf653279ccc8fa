"""The output layer, which holds over half of a decoder's FLOPs, and its loss.

It computes what nn.Linear and F.cross_entropy do, and leaves the work to them except on a CPU.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# MKL's product slows down when the rows of its result are long, so it gets blocks of words.
_BLOCK_WORDS = 1024


class OutputLayer(nn.Linear):
    def forward(self, readout: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not _is_plain_cpu(readout):
            return super().forward(readout)
        return _in_blocks(readout, self.weight, self.bias)

    def loss(self, readout: Tensor, targets: Tensor) -> Tensor:
        """The summed negative log-likelihood. readout [tokens, H]; targets [tokens]."""
        if _is_plain_cpu(readout):
            return _CrossEntropy.apply(readout, self.weight, self.bias, targets)
        return F.cross_entropy(self(readout), targets, reduction="sum")


class _CrossEntropy(torch.autograd.Function):
    """One [tokens, V] buffer holds the logits, then P, then the gradient. Autograd makes four."""

    @staticmethod
    def forward(ctx: Any, readout: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        logits, right = _in_blocks(readout, weight, bias), (torch.arange(len(targets)), targets)
        behind_best = logits.amax(1) - logits[right]
        p = torch.softmax(logits, 1, out=logits)
        # By way of the best word, whose probability cannot underflow as the target's can.
        loss = (behind_best - p.amax(1).log()).sum()
        p[right] -= 1
        ctx.save_for_backward(readout, weight, p)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        readout, weight, error = ctx.saved_tensors
        return (error @ weight) * scale, error.T @ (readout * scale), error.sum(0) * scale, None


def _is_plain_cpu(readout: Tensor) -> bool:
    return readout.is_cpu and not torch.is_autocast_enabled("cpu")


def _in_blocks(readout: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = readout.new_empty(*readout.shape[:-1], len(weight))
    for start in range(0, len(weight), _BLOCK_WORDS):
        words = slice(start, start + _BLOCK_WORDS)
        logits[..., words] = F.linear(readout, weight[words], bias[words])
    return logits
