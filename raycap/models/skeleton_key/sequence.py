"""What the LSTMs and the transformer share: packed teacher forcing, the loss and the gates."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.generation.config import PAD
from raycap.models.skeleton_key.output import UNWEIGHTED, LossWeights, OutputLayer
from raycap.models.skeleton_key.vocabulary import END, START


def with_end_tokens(sequences: Tensor) -> Tensor:
    """A search's sequences [rows, max_length] as targets for teacher forcing."""
    targets = F.pad(sequences, (0, 1), value=PAD)
    return targets.scatter(1, (sequences != PAD).sum(1, keepdim=True), END)


@dataclass(frozen=True)
class PackedTokens:
    """The real tokens of padded sequences, time-major with the longest sequences first.

    At each step the live sequences are a prefix of the last step's, so padding costs nothing.
    """

    row: Tensor  # [tokens] The sequence that each token belongs to.
    time: Tensor  # [tokens]
    sizes: list[int]  # Live sequences at each step.
    inputs: Tensor  # [tokens] The word before, or START.
    targets: Tensor  # [tokens]

    @classmethod
    def of(cls, targets: Tensor, fed: Tensor | None = None) -> Self:
        """`targets` is [sequences, steps], padded on the right with PAD. `fed` replaces inputs."""
        real = targets != PAD
        order = real.sum(1).argsort(descending=True, stable=True)
        time, rank = real[order].T.nonzero(as_tuple=True)
        row = order[rank]
        inputs = torch.where(time > 0, (targets if fed is None else fed)[row, time - 1], START)
        return cls(row, time, time.bincount().tolist(), inputs, targets[row, time])


@dataclass(frozen=True)
class DecoderOutput:
    """A teacher-forced pass over images, a row for each token of `packed`."""

    packed: PackedTokens
    values: Tensor  # [images, L, D] v_ij
    image: Tensor  # [tokens]
    hidden: Tensor  # [tokens, H] h_t, which emits the target.
    readout: Tensor  # [tokens, H] What the output layer reads: h_t, or more with a deep output.
    alpha: Tensor  # [tokens, L] The pre-word α.
    states_before: list[tuple[Tensor, Tensor]]  # h_{t-1} and c_{t-1}, by step.

    def hidden_at(self, tokens: Tensor, moment: str) -> Tensor:
        """The state before those tokens, the one that emits them, or their sentence's last."""
        if moment == "previous":
            return torch.cat([hidden for hidden, _ in self.states_before])[tokens]
        if moment == "final":
            row = self.packed.row
            places = torch.arange(len(row), device=row.device)
            last = row.new_zeros(self.packed.sizes[0]).scatter_reduce(0, row, places, "amax")
            return self.hidden[last[row[tokens]]]
        return self.hidden[tokens]


class LanguageModel(nn.Module):
    """A sequence model that learns: its readout goes through dropout to an output layer."""

    dropout: nn.Dropout
    output: OutputLayer

    def loss(
        self, readout: Tensor, packed: PackedTokens, weights: LossWeights = UNWEIGHTED
    ) -> tuple[Tensor, int]:
        """The summed cross-entropy of the targets, and their number."""
        losses = self.output.losses(self.dropout(readout), packed.targets, weights.smoothing)
        return weights.total(losses, packed.row)


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The LSTM's non-linear half. Callers sum the gates, so that they can share their terms."""
    inward, forget, candidate, outward = gates.chunk(4, dim=-1)
    cell = forget.sigmoid() * cell + inward.sigmoid() * candidate.tanh()
    return outward.sigmoid() * cell.tanh(), cell


class WordGates(nn.Module):
    """A word's term in the gates. Decoding looks it up in a table rather than multiplying."""

    def __init__(self, words: int, embedding: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, embedding)
        self.dropout = nn.Dropout(dropout)
        self.gates = nn.Linear(embedding, 4 * hidden)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self._table: Tensor | None = None
        self.register_load_state_dict_post_hook(WordGates._forget_table)

    def forward(self, words: Tensor) -> Tensor:
        return self.gates(self.dropout(self.embedding(words)))

    @torch.no_grad()
    def look_up(self, words: Tensor) -> Tensor:
        if self.training:
            return self(words)
        if self._table is None or self._table.device != words.device:
            self._table = self.gates(self.embedding.weight)
        return self._table.index_select(0, words)

    def train(self, mode: bool = True) -> Self:
        self._forget_table()
        return super().train(mode)

    def _forget_table(self, *_: object) -> None:
        self._table = None
