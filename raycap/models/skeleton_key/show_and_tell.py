"""An LSTM that gets its condition once, before the start token (Vinyals et al. 2015)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raycap.models.generation.search import select_rows
from raycap.models.skeleton_key import sequence
from raycap.models.skeleton_key.attention import grid_cells
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.output import OutputLayer
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens, lstm_cell
from raycap.models.skeleton_key.step_linear import StepLinear


@dataclass(frozen=True)
class LSTMState:
    hidden: Tensor  # [rows, H]
    cell: Tensor  # [rows, H]
    width: int = 1


class ConditionedLSTM(sequence.LanguageModel):
    def __init__(self, words: int, hidden: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        self.word_gates = sequence.WordGates(words, config.embedding, hidden, config.dropout)
        self.hidden_gates = nn.Linear(hidden, 4 * hidden, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.output = OutputLayer(hidden, self.embedding, config.tie_embeddings)
        # With its forget gates half shut, it would lose the condition before learning to use it.
        nn.init.constant_(self.word_gates.gates.bias[hidden : 2 * hidden], 2.0)

    @property
    def embedding(self) -> nn.Embedding:
        return self.word_gates.embedding

    def start(self, first_input: Tensor) -> LSTMState:
        """Step -1, from a zero state. The start token comes next."""
        gates = self.word_gates.gates(self.dropout(first_input))
        return LSTMState(*lstm_cell(gates, gates.new_zeros(())))

    def step(self, state: LSTMState, words: Tensor) -> tuple[Tensor, LSTMState]:
        by_word = self.word_gates.look_up(words)
        gates = torch.addmm(by_word, state.hidden, self.hidden_gates.weight.T)
        hidden, cell = lstm_cell(gates, state.cell)
        return self.output(self.dropout(hidden)), LSTMState(hidden, cell, state.width)

    def reorder(self, state: LSTMState, groups: Tensor, parents: Tensor) -> LSTMState:
        both = (select_rows(x, state.width, groups, parents) for x in (state.hidden, state.cell))
        hidden, cell = both
        return LSTMState(hidden, cell, parents.shape[1])

    def _unroll(
        self, state: LSTMState, packed: PackedTokens
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Teacher forcing from `state`, longest sequence first -> h_t, and the states before."""
        hidden, cell, hiddens, before = state.hidden, state.cell, [], []
        by_word = self.word_gates(packed.inputs)
        gates = StepLinear(by_word, packed.sizes, [self.hidden_gates.weight])
        for live in packed.sizes:
            hidden, cell = hidden[:live], cell[:live]
            before.append((hidden, cell))
            hidden, cell = lstm_cell(gates(hidden), cell)
            hiddens.append(hidden)
        return torch.cat(hiddens), before


class ShowAndTellLSTM(ConditionedLSTM):
    """The Skel-LSTM without attention, as on Stock3M (Skeleton Key, section 4.2).

    With `image_input: state` it is FC_NAT or CV_NAT of Sketchy Scene Captioning. Having no z_t,
    their Eq. 8 is one linear map, which the output layer is.
    """

    def __init__(self, words: int, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__(words, config.hidden, config)
        self.as_word = config.image_input == "word"
        size = config.embedding if self.as_word else 2 * config.hidden
        self.embed_image = nn.Linear(channels, size)

    def encode(self, features: Tensor) -> Tensor:
        """As SkelLSTM.encode. Without attention there is nothing to prepare."""
        return features

    def start(self, features: Tensor) -> LSTMState:
        has_embedding = grid_cells(features.shape[1]) < features.shape[1]
        embedded = self.embed_image(features[:, -1] if has_embedding else features.mean(1))
        if self.as_word:
            return super().start(embedded)
        hidden, cell = embedded.tanh().chunk(2, dim=-1)  # Its Eqs. 1 and 6
        return LSTMState(hidden, cell)

    def forward(self, features: Tensor, image: Tensor, packed: PackedTokens) -> DecoderOutput:
        """As SkelLSTM.forward. Its α is over no locations."""
        state, token_image = self.start(features), image[packed.row]
        rows = token_image[: packed.sizes[0]]
        hidden, before = self._unroll(LSTMState(state.hidden[rows], state.cell[rows]), packed)
        return DecoderOutput(packed, features, token_image, hidden, hidden, hidden[:, :0], before)
