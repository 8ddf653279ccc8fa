"""The output layer, which holds over half of a decoder's FLOPs, and its loss.

It computes what nn.Linear and F.cross_entropy do, and leaves the work to them except on a CPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# MKL's product slows down when the rows of its result are long, so it gets blocks of words.
_BLOCK_WORDS = 1024


@dataclass(frozen=True)
class LossWeights:
    """Label smoothing, and a weight for each sequence's tokens."""

    smoothing: float = 0.0
    weights: Tensor | None = None  # [sequences]

    def of(self, rows: Tensor) -> "LossWeights":
        """For sequences that each belong to one of those rows."""
        return self if self.weights is None else LossWeights(self.smoothing, self.weights[rows])

    def total(self, losses: Tensor, rows: Tensor) -> tuple[Tensor, int]:
        """The sum of `losses`, each of one of those rows, and their number."""
        weighted = losses if self.weights is None else losses * self.weights[rows]
        return weighted.sum(), len(losses)


UNWEIGHTED = LossWeights()


class OutputLayer(nn.Linear):
    def __init__(self, size: int, embedding: nn.Embedding, tied: bool) -> None:
        words, width = embedding.weight.shape
        super().__init__(width if tied else size, words)
        self.narrow: nn.Module = nn.Identity()
        if tied:
            self.weight, self.narrow = embedding.weight, nn.Linear(size, width, bias=False)

    def forward(self, readout: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not _is_plain_cpu(readout):
            return super().forward(self.narrow(readout))
        return _in_blocks(self.narrow(readout), self.weight, self.bias)

    def losses(self, readout: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The cross-entropy of each token. readout [tokens, H]; targets [tokens]."""
        if _is_plain_cpu(readout):
            narrowed = self.narrow(readout)
            return _CrossEntropy.apply(narrowed, self.weight, self.bias, targets, smoothing)
        return F.cross_entropy(self(readout), targets, reduction="none", label_smoothing=smoothing)


class _CrossEntropy(torch.autograd.Function):
    """One [tokens, V] buffer holds the logits, then P, then the gradient. Autograd makes four."""

    @staticmethod
    def forward(
        ctx: Any, readout: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float
    ) -> Tensor:
        logits, right = _in_blocks(readout, weight, bias), (torch.arange(len(targets)), targets)
        wanted = logits[right].lerp(logits.mean(1), smoothing) if smoothing else logits[right]
        behind_best = logits.amax(1) - wanted
        p = torch.softmax(logits, 1, out=logits)
        # By way of the best word, whose probability cannot underflow as the target's can.
        losses = behind_best - p.amax(1).log()
        p[right] -= 1 - smoothing
        ctx.save_for_backward(readout, weight, p.sub_(smoothing / len(weight)) if smoothing else p)
        return losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        readout, weight, error = ctx.saved_tensors
        by_readout = (error @ weight) * scale[:, None]
        return by_readout, error.T @ (readout * scale[:, None]), scale @ error, None, None


def _is_plain_cpu(readout: Tensor) -> bool:
    return readout.is_cpu and not torch.is_autocast_enabled("cpu")


def _in_blocks(readout: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = readout.new_empty(*readout.shape[:-1], len(weight))
    for start in range(0, len(weight), _BLOCK_WORDS):
        words = slice(start, start + _BLOCK_WORDS)
        logits[..., words] = F.linear(readout, weight[words], bias[words])
    return logits
