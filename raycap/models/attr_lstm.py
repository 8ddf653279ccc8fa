"""The Attr-LSTM (Skeleton Key, section 3.2): the words that describe one skeleton word."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raycap.config import ModelConfig
from raycap.models.sequence import Packing, WordGates, lstm_cell, select_rows


@dataclass(frozen=True)
class AttrState:
    hidden: Tensor  # [rows, H]
    cell: Tensor  # [rows, H]
    width: int = 1


class AttrLSTM(nn.Module):
    def __init__(self, words: int, channels: int, config: ModelConfig) -> None:
        super().__init__()
        size = config.attribute_hidden
        self.from_image = nn.Linear(channels, config.embedding)  # W_I
        self.from_word = nn.Linear(config.embedding, config.embedding, bias=False)  # W_t
        self.from_hidden = nn.Linear(config.hidden, config.embedding, bias=False)  # W_h
        self.word_gates = WordGates(words, config.embedding, size, config.dropout)
        self.hidden_gates = nn.Linear(size, 4 * size, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(size, words)

    def first_input(self, context: Tensor, word: Tensor, hidden: Tensor) -> Tensor:
        """Eq. 5: x_{-1} = MLP(W_I z_T + W_t s_T + W_h h_T) -> [skeleton words, embedding]."""
        return (self.from_image(context) + self.from_word(word) + self.from_hidden(hidden)).relu()

    def start(self, first_input: Tensor) -> AttrState:
        """Step -1, from a zero state. The start token comes next."""
        gates = self.word_gates.gates(self.dropout(first_input))
        return AttrState(*lstm_cell(gates, gates.new_zeros(())))

    def step(self, state: AttrState, words: Tensor) -> tuple[Tensor, AttrState]:
        hidden, cell = self._cell(self.word_gates.look_up(words), state.hidden, state.cell)
        return self.logits(hidden), AttrState(hidden, cell, state.width)

    def reorder(self, state: AttrState, groups: Tensor, parents: Tensor) -> AttrState:
        both = (select_rows(x, state.width, groups, parents) for x in (state.hidden, state.cell))
        hidden, cell = both
        return AttrState(hidden, cell, parents.shape[1])

    def forward(self, first_input: Tensor, packing: Packing) -> Tensor:
        """Teacher forcing -> logits [tokens, V], a row for each token of `packing`."""
        state = self.start(first_input[packing.row[: packing.sizes[0]]])
        hidden, cell, hiddens = state.hidden, state.cell, []
        for word_gates in self.word_gates(packing.inputs).split(packing.sizes):
            live = len(word_gates)
            hidden, cell = self._cell(word_gates, hidden[:live], cell[:live])
            hiddens.append(hidden)
        return self.logits(torch.cat(hiddens))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.dropout(hidden))

    def _cell(self, word_gates: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return lstm_cell(torch.addmm(word_gates, hidden, self.hidden_gates.weight.T), cell)
