"""Other LSTMs for the two passes: a skeleton without attention, and attributes in context.

Shapes: L locations, D channels, E the embedding size, H hidden units.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.equations import (
    AttrLSTM,
    ShowAndTellLSTM,
    SoftAttention,
    context_vector,
)
from raycap.models.skeleton_key.sequences import (
    Memory,
    PackedTokens,
    RowLayout,
    SkeletonWords,
    State,
    Trace,
    grid_cells,
    places_in_groups,
    take,
)
from raycap.models.skeleton_key.vocabulary import END


class NoAttentionLSTM(ShowAndTellLSTM):
    """The Skel-LSTM as on Stock3M (Skeleton Key, section 4.2): its Eqs. 3 and 4 as they stand.

    With `image_input: state` it is FC_NAT or CV_NAT of Sketchy Scene Captioning. They have no z_t,
    so Eq. 8 of that paper is one linear map, which the output layer is.
    """

    def __init__(self, words: int, shape: Shape, config: SkeletonKeyConfig) -> None:
        super().__init__(words, config.hidden, config)
        self.as_word = config.image_input == "word"
        size = config.embedding if self.as_word else 2 * config.hidden
        self.embed_image = nn.Linear(shape[1], size)

    def encode(self, features: Tensor) -> Memory:
        return Memory(features, features)

    def start(self, memory: Memory, layout: RowLayout) -> State:
        features = memory.features
        has_embedding = grid_cells(features.shape[1]) < features.shape[1]
        embedded = self.embed_image(features[:, -1] if has_embedding else features.mean(1))
        if self.as_word:
            hidden, cell = self.first_state(embedded)
        else:
            hidden, cell = embedded.tanh().chunk(2, dim=-1)  # Sketchy Scene's Eqs. 1 and 6
        return State(memory, layout, (hidden[layout.image], cell[layout.image]))

    def step(self, state: State, words: Tensor) -> tuple[Tensor, State]:
        hidden, cell = self.advance(self.word_gates(words), *state.rows)
        return self.output(hidden), state.with_rows(hidden, cell)

    def forward(self, state: State, packed: PackedTokens) -> Trace:
        hidden = self.unroll(self.word_gates(packed.inputs), packed.sizes, *state.rows)
        before = packed.shifted(state.rows[0], hidden)
        return Trace(packed, state.memory, hidden, hidden, hidden[:, :0], before)


class _Context(NamedTuple):
    slots: Tensor  # [words, E] For each skeleton word: itself, and the words after it.
    slot_gates: Tensor  # [words, 4H]
    values: Tensor  # [images, L, D]
    keys: Tensor | None  # [images, L, A]


class ContextLSTM(AttrLSTM):
    """An attribute decoder that knows the rest of its caption.

    The paper's Attr-LSTM starts afresh at each skeleton word. This one reads through the sentence,
    so it remembers what it wrote. At each step it is told the skeleton word that it is describing
    and those still to come, and it attends to the image itself. END moves it on to the next word.
    """

    def __init__(self, words: int, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__(words, channels, config)
        hidden, size = config.attribute_hidden, config.projection or channels
        self.from_rest = nn.Linear(2 * config.embedding, config.embedding, bias=False)
        self.slot_gates = nn.Linear(config.embedding, 4 * hidden, bias=False)
        self.attention = SoftAttention(size, hidden, config.attention) if config.attention else None
        seen = hidden + config.embedding + (size if config.attention else 0)
        self.deep_output = nn.Linear(seen, hidden, bias=False)

    def forward(
        self, words: SkeletonWords, attributes: np.ndarray
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        # Join the attributes of each sentence's words into one sequence.
        word, place = (attributes != PAD).nonzero()
        sentence = np.arange(len(words.lengths)).repeat(words.lengths)[word]
        time = places_in_groups(sentence)
        targets, described = np.full((2, len(words.lengths), time.max() + 1), PAD)
        targets[sentence, time] = attributes[word, place]
        described[sentence, time] = word

        context, device = self._context(words), words.values.device
        packed = PackedTokens.of(targets, words.image, device)
        word = described[packed.row, packed.time]
        gates = self.word_gates(packed.inputs) + take(context.slot_gates, word)
        zeros = gates.new_zeros(packed.sizes[0], self.hidden_gates.in_features)
        hidden = self.unroll(gates, packed.sizes, zeros, zeros)
        layout = RowLayout.of(packed.image, len(words.values), device)
        readout = self._readout(context, hidden, take(context.slots, word), layout)
        return readout, packed.targets, word

    def start(self, words: SkeletonWords) -> State:
        zeros = words.first_inputs.new_zeros(len(words.lengths), self.hidden_gates.in_features)
        return State(self._context(words), words.layout, (zeros, zeros, words.first_word))

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        context = state.memory
        hidden, cell, word = state.rows
        word = (word + (tokens == END)).clamp(max=len(context.slots) - 1)
        gates = self.word_gates(tokens) + context.slot_gates[word]
        hidden, cell = self.advance(gates, hidden, cell)
        readout = self._readout(context, hidden, context.slots[word], state.layout)
        return self.output(readout), state.with_rows(hidden, cell, word)

    def _context(self, words: SkeletonWords) -> _Context:
        """Add to each word's Eq. 5 that of the next word, and the mean of all that follow."""
        first_inputs, count = words.first_inputs, len(words.lengths)
        sentence = np.arange(count).repeat(words.lengths)
        layout = RowLayout.of(sentence, count, first_inputs.device)
        following = F.pad(layout.by_image(first_inputs)[:, 1:], (0, 0, 0, 1))  # [sentences, T, E]
        sums = layout.to_rows(following.flip(1).cumsum(1).flip(1))
        left = np.maximum(words.lengths[sentence] - places_in_groups(sentence) - 1, 1)
        means = sums / to_device(left, first_inputs.device)[:, None]
        rest = self.from_rest(torch.cat([layout.to_rows(following), means], dim=1))
        slots = self.dropout(first_inputs + rest)
        keys = self.attention.keys(words.values) if self.attention else None
        return _Context(slots, self.slot_gates(slots), words.values, keys)

    def _readout(
        self, context: _Context, hidden: Tensor, slot: Tensor, layout: RowLayout
    ) -> Tensor:
        """Attention follows the LSTM (Luong et al. 2015), so all tokens attend at once."""
        seen = [hidden, slot]
        if self.attention:
            alpha = self.attention(context.keys, hidden, layout)
            seen.append(context_vector(alpha, context.values, layout))
        return self.deep_output(torch.cat(seen, dim=-1))
