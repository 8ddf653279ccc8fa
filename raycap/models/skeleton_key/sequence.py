"""What search needs of a sequence model, and the packed layout of teacher-forced passes."""

from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from raycap.models.skeleton_key.output import PLAIN, LossWeights, OutputLayer
from raycap.models.skeleton_key.vocabulary import PAD, START

State = TypeVar("State")


class SequenceModel(Protocol[State]):
    """A state has rows in groups of equal width: one group a sequence, one row a hypothesis."""

    def start(self, condition: Any) -> State:
        """The state before the first word, with one row in each group."""

    def step(self, state: State, words: Tensor) -> tuple[Tensor, State]:
        """Feed each row its last word [rows]; return logits [rows, V] for the next."""

    def reorder(self, state: State, groups: Tensor, parents: Tensor) -> State:
        """Keep `groups` [G], with new rows copied from their rows `parents` [G, width]."""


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
        """`targets` is [sequences, steps], padded on the right with PAD. `fed` is read instead."""
        real = targets != PAD
        order = real.sum(1).argsort(descending=True, stable=True)
        time, rank = real[order].T.nonzero(as_tuple=True)
        row = order[rank]
        inputs = torch.where(time > 0, (targets if fed is None else fed)[row, time - 1], START)
        return cls(row, time, time.bincount().tolist(), inputs, targets[row, time])


@dataclass(frozen=True)
class DecoderOutput:
    """A teacher-forced pass over images, a row for each token of `packing`."""

    packing: PackedTokens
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
            row = self.packing.row
            places = torch.arange(len(row), device=row.device)
            last = row.new_zeros(self.packing.sizes[0]).scatter_reduce(0, row, places, "amax")
            return self.hidden[last[row[tokens]]]
        return self.hidden[tokens]


class LanguageModel(nn.Module):
    """A sequence model that learns: its readout goes through dropout to an output layer."""

    dropout: nn.Dropout
    output: OutputLayer

    def loss(
        self, readout: Tensor, packing: PackedTokens, marking: LossWeights = PLAIN
    ) -> tuple[Tensor, int]:
        """The summed cross-entropy of the targets, and their number."""
        losses = self.output.losses(self.dropout(readout), packing.targets, marking.smoothing)
        return marking.total(losses, packing.row)


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The LSTM's non-linear half. Callers sum the gates, so that they can share their terms."""
    inward, forget, candidate, outward = gates.chunk(4, dim=-1)
    cell = forget.sigmoid() * cell + inward.sigmoid() * candidate.tanh()
    return outward.sigmoid() * cell.tanh(), cell


def select_rows(rows: Tensor, width: int, groups: Tensor, parents: Tensor) -> Tensor:
    """`reorder` for one tensor of a state whose groups are `width` rows wide."""
    return rows.index_select(0, (groups[:, None] * width + parents).flatten())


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
