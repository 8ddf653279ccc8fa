"""The Skel-LSTM (Skeleton Key, section 3.2): an LSTM with soft attention.

On whole captions it is also the paper's flat baseline.
Shapes: L locations, D channels, H hidden units, V words.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raycap.config import ModelConfig
from raycap.models.attention import Slots, SoftAttention, weighted_sum
from raycap.models.sequence import Packing, Trace, WordGates, lstm_cell, select_rows

# Eq. 6 holds a distribution over words for each location; this bounds it to 16 MB at a time.
_REFINED_LOGITS = 4 << 20


@dataclass(frozen=True)
class Memory:
    values: Tensor  # [images, L, D] v_ij
    keys: Tensor  # [images, L, A]


@dataclass(frozen=True)
class SkelState:
    memory: Memory
    hidden: Tensor  # [rows, H]
    cell: Tensor  # [rows, H]


class SkelLSTM(nn.Module):
    def __init__(self, words: int, shape: tuple[int, int], config: ModelConfig) -> None:
        super().__init__()
        assert config.attention
        locations, channels = shape
        size = config.projection or channels
        self.project: nn.Module = nn.Identity()
        if config.projection:
            self.project = nn.Sequential(nn.Linear(channels, size), nn.ReLU())
        self.positions = None
        if config.positions:
            self.positions = nn.Parameter(0.1 * torch.randn(locations, size))
        self.initial = nn.Linear(size, 2 * config.hidden)
        self.attention = SoftAttention(size, config.hidden, config.attention)
        self.word_gates = WordGates(words, config.embedding, config.hidden, config.dropout)
        self.context_gates = nn.Linear(size, 4 * config.hidden, bias=False)
        self.hidden_gates = nn.Linear(config.hidden, 4 * config.hidden, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.hidden, words)

    def start(self, features: Tensor) -> SkelState:
        values = self.dropout(self.project(features))
        if self.positions is not None:
            values = values + self.positions
        hidden, cell = self.initial(values.mean(1)).tanh().chunk(2, dim=-1)
        return SkelState(Memory(values, self.attention.keys(values)), hidden, cell)

    def step(self, state: SkelState, words: Tensor) -> tuple[Tensor, SkelState]:
        alpha = self.attention.regular(state.memory.keys, state.hidden)  # Eq. 1
        context = (alpha @ state.memory.values).flatten(0, 1)  # Eq. 2
        hidden, cell = self._cell(self.word_gates.look_up(words), context, state.hidden, state.cell)
        return self.logits(hidden), SkelState(state.memory, hidden, cell)

    def reorder(self, state: SkelState, groups: Tensor, parents: Tensor) -> SkelState:
        memory = state.memory
        width = len(state.hidden) // len(memory.values)
        if len(groups) < len(memory.values):
            memory = Memory(memory.values[groups], memory.keys[groups])
        hidden, cell = (select_rows(x, width, groups, parents) for x in (state.hidden, state.cell))
        return SkelState(memory, hidden, cell)

    def forward(self, features: Tensor, image: Tensor, targets: Tensor) -> Trace:
        """Teacher forcing. features [images, L, D]; image [captions]; targets [captions, T]."""
        packing, state = Packing.of(targets), self.start(features)
        memory, token_image = state.memory, image[packing.row]
        slots = Slots.of(token_image[: packing.sizes[0]])
        hidden, cell = state.hidden[slots.image], state.cell[slots.image]
        hiddens, alphas, before = [], [], []
        for word_gates in self.word_gates(packing.inputs).split(packing.sizes):
            live = len(word_gates)
            hidden, cell, slots = hidden[:live], cell[:live], slots.first(live)
            before.append((hidden, cell))
            alpha = self.attention.ragged(memory.keys, hidden, slots.image)  # Eq. 1
            context = weighted_sum(alpha, memory.values, slots)  # Eq. 2
            hidden, cell = self._cell(word_gates, context, hidden, cell)
            hiddens.append(hidden)
            alphas.append(alpha)
        hidden, alpha = torch.cat(hiddens), torch.cat(alphas)
        return Trace(packing, memory.values, token_image, hidden, alpha, before)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self.dropout(hidden))

    @torch.no_grad()
    def post_word_alpha(self, trace: Trace, tokens: Tensor) -> Tensor:
        """Eq. 6 for those `tokens` of the trace: α_ij ∝ P_attend · P_ij -> [tokens, L].

        P_ij is the step run on v_ij in place of z. Its gates are a term of the token plus a term
        of the location, so each is computed once.
        """
        hidden, cell = (torch.cat(x)[tokens] for x in zip(*trace.states_before, strict=True))
        by_token = self.word_gates.look_up(trace.packing.inputs[tokens]) + self.hidden_gates(hidden)
        by_location = self.context_gates(trace.values)  # [images, L, 4H]
        locations, words = by_location.shape[1], self.output.out_features
        refined = trace.alpha.new_empty(len(tokens), locations)
        size = max(_REFINED_LOGITS // (locations * words), 1)
        for part in (slice(start, start + size) for start in range(0, len(tokens), size)):
            gates = by_location[trace.image[tokens[part]]].add_(by_token[part, None])
            at_location = self.output(lstm_cell(gates, cell[part, None])[0]).softmax(-1)
            attended = self.output(trace.hidden[tokens[part]]).softmax(-1)
            agreement = (at_location @ attended[:, :, None]).squeeze(-1).float()
            agreement.clamp_(min=torch.finfo(agreement.dtype).tiny)
            refined[part] = agreement / agreement.sum(-1, keepdim=True)
        return refined

    def _cell(
        self, word_gates: Tensor, context: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = torch.addmm(word_gates, context, self.context_gates.weight.T)
        return lstm_cell(torch.addmm(gates, hidden, self.hidden_gates.weight.T), cell)
