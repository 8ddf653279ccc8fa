"""Stock operations in forms that are faster on a CPU. They change no result, but for rounding.

Without each, the benchmarks take this much longer on one core of an AMD EPYC:

    tanh_              17% in `beam_search`, and 12% in a training step of the default model
    _linear_in_blocks  12% in `beam_search`
    WordGates' table    9% in `beam_search`
    in_pieces           4% in `beam_search`, and 10% in a training step of the default model
    _CrossEntropy      13% in `train_step`

A GPU uses the table too, and otherwise torch's own operations, with `packed_lstm` for nn.LSTM.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CACHED_NUMBERS = 1 << 20  # As many as stay in a CPU's cache.
_BLOCK_WORDS = 1024
_NARROW = 64  # MKL takes up to four times as long over a product with so few columns.


def _is_plain_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_autocast_enabled("cpu")


def tanh_(x: Tensor) -> Tensor:
    """torch.tanh_, which on a CPU takes three times as long as a sigmoid."""
    return _Tanh.apply(x) if _is_plain_cpu(x) else x.tanh_()


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return torch.add(-1, x.mul_(2).sigmoid_(), alpha=2, out=x)  # 2 · sigmoid(2x) − 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def in_pieces(function: Callable[..., Tensor], numbers_per_row: int, *inputs: Tensor) -> Tensor:
    """function(*inputs). A CPU takes as many rows at a time as stay in its cache."""
    if not inputs[0].is_cpu:
        return function(*inputs)
    size = max(_CACHED_NUMBERS // numbers_per_row, 1)
    return torch.cat(list(map(function, *(x.split(size) for x in inputs))))


def packed_lstm(
    inputs: Tensor, sizes: list[int], state: tuple[Tensor, Tensor], weights: list[Tensor]
) -> Tensor:
    """What nn.LSTM runs on a PackedSequence, which is one cuDNN call. [tokens, E] -> [tokens, H].

    `weights` are those of the inputs, those of h, and the bias. They are not held by an nn.LSTM,
    since a search needs the gates' terms apart, and its second bias would double the first's rate.
    """
    is_cast = inputs.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if is_cast else weights[0].dtype
    # Autocast gives cuDNN's LSTM fp16 even if asked for bf16, and gradients would leave its range.
    with torch.autocast("cuda", enabled=False):
        weights = [*weights, torch.zeros_like(weights[-1])]
        # cuDNN wants them in this order in one buffer, or it warns and copies them itself.
        buffer = torch.cat([x.flatten() for x in weights]).to(dtype)
        views = list(map(Tensor.view_as, buffer.split([x.numel() for x in weights]), weights))
        first = [x[None].to(dtype).contiguous() for x in state]
        # Biases, layers, dropout, whether a backward pass may follow, and two directions.
        options = True, 1, 0.0, torch.is_grad_enabled(), False
        return torch.lstm(inputs.to(dtype), torch.tensor(sizes), first, views, *options)[0]


class WordGates(nn.Module):
    """A word's embedding, and its term in an LSTM's gates. Decoding looks that up in a table."""

    def __init__(self, words: int, embedding: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, embedding)
        self.dropout = nn.Dropout(dropout)
        self.gates = nn.Linear(embedding, 4 * hidden)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self._table: Tensor | None = None
        self.register_load_state_dict_post_hook(WordGates._forget_table)

    def embed(self, words: Tensor) -> Tensor:
        return self.dropout(self.embedding(words))

    def forward(self, words: Tensor) -> Tensor:
        if self.training or torch.is_grad_enabled():
            return self.gates(self.embed(words))
        if self._table is None or self._table.device != words.device:
            self._table = self.gates(self.embedding.weight)
        return self._table.index_select(0, words)

    def train(self, mode: bool = True) -> Self:
        self._forget_table()
        return super().train(mode)

    def _forget_table(self, *_: object) -> None:
        self._table = None


class OutputLayer(nn.Linear):
    """The logits of all words, which take over half of a decoder's FLOPs, and their loss."""

    def __init__(self, size: int, embedding: nn.Embedding, tied: bool) -> None:
        words, width = embedding.weight.shape
        super().__init__(width if tied else size, words)
        self.narrow: nn.Module = nn.Identity()
        if tied:
            self.weight = embedding.weight
            self.narrow = nn.Linear(size, width, bias=False)

    def forward(self, readout: Tensor) -> Tensor:
        in_blocks = _is_plain_cpu(readout) and not torch.is_grad_enabled()
        linear = _linear_in_blocks if in_blocks else F.linear
        return linear(self.narrow(readout), self.weight, self.bias)

    def losses(
        self, readout: Tensor, targets: Tensor, smoothing: float = 0.0, added: Tensor | None = None
    ) -> Tensor:
        """Each token's cross-entropy. readout [tokens, H]; `added` [tokens, V] joins the logits."""
        if _is_plain_cpu(readout):
            narrowed = self.narrow(readout)
            return _CrossEntropy.apply(narrowed, self.weight, self.bias, added, targets, smoothing)
        logits = self(readout) if added is None else self(readout) + added
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def _linear_in_blocks(readout: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear. MKL's product slows down when the rows of its result are long."""
    rows = readout.flatten(0, -2)
    logits = rows.new_empty(len(rows), len(weight))
    for start in range(0, len(weight), _BLOCK_WORDS):
        words = slice(start, start + _BLOCK_WORDS)
        torch.addmm(bias[words], rows, weight[words].T, out=logits[:, words])
    return logits.unflatten(0, readout.shape[:-1])


class _CrossEntropy(torch.autograd.Function):
    """One [tokens, V] buffer holds the logits, then P, then the gradient. Autograd makes four."""

    @staticmethod
    def forward(
        ctx: Any,
        readout: Tensor,
        weight: Tensor,
        bias: Tensor,
        added: Tensor | None,
        targets: Tensor,
        smoothing: float,
    ) -> Tensor:
        logits = _linear_in_blocks(readout, weight, bias)
        if added is not None:
            logits += added
        right = torch.arange(len(targets)), targets
        wanted = logits[right].lerp(logits.mean(1), smoothing) if smoothing else logits[right]
        behind_best = logits.amax(1) - wanted
        p = torch.softmax(logits, 1, out=logits)
        # By way of the best word, whose probability cannot underflow as the target's can.
        losses = behind_best - p.amax(1).log()
        p[right] -= 1 - smoothing
        ctx.save_for_backward(readout, weight, p.sub_(smoothing / len(weight)) if smoothing else p)
        return losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        readout, weight, error = ctx.saved_tensors
        by_readout = (error @ weight) * scale[:, None]
        scaled = readout * scale[:, None]
        by_weight = (scaled.T @ error).T if weight.shape[1] < _NARROW else error.T @ scaled
        by_added = error * scale[:, None] if ctx.needs_input_grad[3] else None
        return by_readout, by_weight, scale @ error, by_added, None, None
