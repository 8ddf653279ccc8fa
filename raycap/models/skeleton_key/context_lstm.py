"""An attribute decoder that knows the rest of its caption.

The paper's Attr-LSTM starts afresh at each skeleton word. This one reads through the sentence,
so it remembers what it wrote. At each step it is told the skeleton word that it is describing and
those still to come, and it attends to the image itself. END moves it on to the next word.

Shapes: L locations, D channels, E the embedding size, H hidden units.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.generation.config import PAD
from raycap.models.generation.search import select_rows
from raycap.models.skeleton_key.attention import RowLayout, SoftAttention, weighted_sum
from raycap.models.skeleton_key.attr_lstm import AttrLSTM
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.sequence import PackedTokens, lstm_cell
from raycap.models.skeleton_key.step_linear import StepLinear
from raycap.models.skeleton_key.vocabulary import END


@dataclass(frozen=True)
class Context:
    """Some sentences' skeletons and images."""

    slots: Tensor  # [words, E] For each skeleton word, in reading order.
    slot_gates: Tensor  # [words, 4H]
    values: Tensor  # [images, L, D]
    keys: Tensor | None  # [images, L, A]


@dataclass(frozen=True)
class ContextState:
    context: Context
    hidden: Tensor  # [rows, H]
    cell: Tensor  # [rows, H]
    slot: Tensor  # [rows] The skeleton word being described.
    image: Tensor  # [rows]
    width: int = 1


class ContextLSTM(AttrLSTM):
    def __init__(self, words: int, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__(words, channels, config)
        hidden, size = config.attribute_hidden, config.projection or channels
        self.from_rest = nn.Linear(2 * config.embedding, config.embedding, bias=False)
        self.slot_gates = nn.Linear(config.embedding, 4 * hidden, bias=False)
        self.attention = SoftAttention(size, hidden, config.attention) if config.attention else None
        seen = hidden + config.embedding + (size if config.attention else 0)
        self.deep_output = nn.Linear(seen, hidden, bias=False)

    def context(self, first_inputs: Tensor, lengths: Tensor, values: Tensor) -> Context:
        """first_inputs [words, E] is Eq. 5, in reading order, for sentences of those `lengths`."""
        real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        padded = first_inputs.new_zeros(*real.shape, first_inputs.shape[1])
        later = F.pad(padded.index_put((real,), first_inputs)[:, 1:], (0, 0, 0, 1))
        left = (lengths[:, None] - real.cumsum(1)).clamp(min=1)
        rest = later.flip(1).cumsum(1).flip(1) / left[:, :, None]
        slots = self.dropout(first_inputs + self.from_rest(torch.cat([later, rest], -1)[real]))
        keys = self.attention.encode(values) if self.attention else None
        return Context(slots, self.slot_gates(slots), values, keys)

    def read(
        self, context: Context, attributes: Tensor, lengths: Tensor, image: Tensor
    ) -> tuple[Tensor, PackedTokens]:
        """Teacher forcing on attributes [words, A] -> the readout of each token, and the tokens."""
        slot, place = (attributes != PAD).nonzero(as_tuple=True)
        row = torch.repeat_interleave(lengths)[slot]
        layout = RowLayout.of(row)
        joined = attributes.new_full((2, len(lengths) * layout.width), PAD)
        joined[:, layout.slot] = torch.stack([attributes[slot, place], slot])
        targets, slots = joined.unflatten(1, (len(lengths), -1))
        packed = PackedTokens.of(targets)
        slot = slots[packed.row, packed.time]
        by_token = self.word_gates(packed.inputs) + context.slot_gates[slot]
        gates = StepLinear(by_token, packed.sizes, [self.hidden_gates.weight])
        hidden = cell = by_token.new_zeros(packed.sizes[0], self.hidden_gates.in_features)
        steps = []
        for live in packed.sizes:
            hidden, cell = lstm_cell(gates(hidden[:live]), cell[:live])
            steps.append(hidden)
        return self._readout(context, torch.cat(steps), slot, image[packed.row]), packed

    def begin(self, context: Context, lengths: Tensor, image: Tensor) -> ContextState:
        zeros = context.slots.new_zeros(len(lengths), self.hidden_gates.in_features)
        return ContextState(context, zeros, zeros, lengths.cumsum(0) - lengths, image)

    def step(self, state: ContextState, words: Tensor) -> tuple[Tensor, ContextState]:  # type: ignore[override]
        context = state.context
        slot = (state.slot + (words == END)).clamp(max=len(context.slots) - 1)
        by_token = self.word_gates.look_up(words) + context.slot_gates[slot]
        gates = torch.addmm(by_token, state.hidden, self.hidden_gates.weight.T)
        hidden, cell = lstm_cell(gates, state.cell)
        logits = self.output(self._readout(context, hidden, slot, state.image))
        return logits, replace(state, hidden=hidden, cell=cell, slot=slot)

    def reorder(self, state: ContextState, groups: Tensor, parents: Tensor) -> ContextState:  # type: ignore[override]
        rows = state.hidden, state.cell, state.slot, state.image
        hidden, cell, slot, image = (select_rows(x, state.width, groups, parents) for x in rows)
        return ContextState(state.context, hidden, cell, slot, image, parents.shape[1])

    def _readout(self, context: Context, hidden: Tensor, slot: Tensor, image: Tensor) -> Tensor:
        """Attention follows the LSTM (Luong et al. 2015), so all tokens attend at once."""
        seen = [hidden, context.slots[slot]]
        if self.attention:
            alpha = self.attention(context.keys, self.attention.query(hidden), image)
            seen.append(weighted_sum(alpha, context.values, RowLayout.of(image)))
        return self.deep_output(torch.cat(seen, dim=-1))
