"""Networks that Skeleton Key's section 3.2 lacks, and the choice among all of them.

They are a skeleton LSTM without attention, a transformer in the Skel-LSTM's place, and an attribute
decoder that knows its context.

Shapes: L locations, D channels, E the embedding size, and H hidden units. The transformer has N
heads of d = H / N numbers, and T words so far.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.equations import (
    AttrLSTM,
    ShowAndTellLSTM,
    SkelLSTM,
    SoftAttention,
    context_vector,
)
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.layers import OutputLayer
from raycap.models.skeleton_key.paragraphs import ParagraphDecoder, ParagraphGenerator, WordLSTM
from raycap.models.skeleton_key.sequences import (
    AttendingModel,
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
from raycap.models.skeleton_key.vocabulary import END, Vocabularies

Attend = Callable[..., Tensor]  # Self-attention over each row's queries, keys and values.


def new_decoder(vocabularies: Vocabularies, shape: Shape, config: SkeletonKeyConfig) -> Decoder:
    attributes = ContextLSTM if config.attribute_context else AttrLSTM
    if config.level == "paragraph":
        return ParagraphDecoder(vocabularies, shape, config, WordLSTM, attributes)
    skeleton: Any = SkelLSTM if config.attention else NoAttentionLSTM
    if config.sequence == "transformer":
        skeleton = Transformer
    return Decoder(vocabularies, shape, config, skeleton, attributes)


def new_generator(members: list[Decoder]) -> Generator:
    is_paragraph = members[0].config.level == "paragraph"
    return ParagraphGenerator(members) if is_paragraph else Generator(members)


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
        return self.next_logits(hidden, state), state.with_rows(hidden, cell)

    def forward(self, state: State, packed: PackedTokens) -> Trace:
        hidden = self.unroll(self.word_gates.embed(packed.inputs), packed.sizes, *state.rows)
        before = packed.shifted(state.rows[0], hidden)
        return Trace(packed, state.memory, hidden, hidden, hidden[:, :0], before)


class _Context(NamedTuple):
    slots: Tensor  # [words, E] For each skeleton word: itself, and the words after it.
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

    def input_weights(self) -> Tensor:
        """Its x_t is a word's embedding, and then the slot of the word that it describes."""
        return torch.cat([super().input_weights(), self.slot_gates.weight], dim=1)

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
        slots = take(context.slots, word)
        inputs = torch.cat([self.word_gates.embed(packed.inputs), slots], dim=1)
        zeros = inputs.new_zeros(packed.sizes[0], self.hidden_gates.in_features)
        hidden = self.unroll(inputs, packed.sizes, zeros, zeros)
        layout = RowLayout.of(packed.image, len(words.values), device)
        readout = self._readout(context, hidden, slots, layout)
        return readout, packed.targets, word

    def start(self, words: SkeletonWords) -> State:
        zeros = words.first_inputs.new_zeros(len(words.lengths), self.hidden_gates.in_features)
        context = self._context(words)
        memory = context, self.slot_gates(context.slots)
        return State(memory, words.layout, (zeros, zeros, words.first_word))

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        context, slot_gates = state.memory
        hidden, cell, word = state.rows
        word = (word + (tokens == END)).clamp(max=len(context.slots) - 1)
        gates = self.word_gates(tokens) + slot_gates[word]
        hidden, cell = self.advance(gates, hidden, cell)
        readout = self._readout(context, hidden, context.slots[word], state.layout)
        return self.next_logits(readout, state), state.with_rows(hidden, cell, word)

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
        return _Context(slots, words.values, keys)

    def _readout(
        self, context: _Context, hidden: Tensor, slot: Tensor, layout: RowLayout
    ) -> Tensor:
        """Attention follows the LSTM (Luong et al. 2015), so all tokens attend at once."""
        seen = [hidden, slot]
        if self.attention:
            alpha = self.attention(context.keys, hidden, layout)
            seen.append(context_vector(alpha, context.values, layout))
        return self.deep_output(torch.cat(seen, dim=-1))


class _DecoderLayer(nn.Module):
    def __init__(self, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden, config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        # Self-attention's queries, keys and values. Stored weights have this name.
        self.own = nn.Linear(width, 3 * width)
        self.from_words = nn.Linear(width, width)
        self.query = nn.Linear(width, width)
        self.from_image = nn.Linear(width, width)
        self.keys_and_values = nn.Linear(channels, 2 * width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        # Halved, as it applies three times in each layer, where an LSTM's applies once.
        self.dropout = nn.Dropout(config.dropout / 2)

    def project_image(self, values: Tensor) -> Tensor:
        """The keys and values that all rows of an image share -> [images, 2, N, L, d]."""
        both = self.keys_and_values(values).unflatten(-1, (2, self.heads, -1))
        return both.permute(0, 2, 3, 1, 4).contiguous()

    def forward(
        self, x: Tensor, self_attention: Attend, cross: Tensor, layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        """x [rows, H] -> the same, and α [rows, L]."""
        qkv = self.own(self.norms[0](x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.dropout(self.from_words(self_attention(qkv).flatten(1)))
        context, alpha = self._cross_attention(self.query(self.norms[1](x)), cross, layout)
        x = x + self.dropout(self.from_image(context))
        return x + self.dropout(self.feed_forward(self.norms[2](x))), alpha

    def _cross_attention(
        self, queries: Tensor, cross: Tensor, layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        """Written out, as the fused kernel does not give α."""
        grid = layout.by_image(queries * cross.shape[-1] ** -0.5)
        grid = grid.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [images, N, width, d]
        alpha = (grid @ cross[:, 0].mT).softmax(-1)  # [images, N, width, L]
        context = (alpha @ cross[:, 1]).transpose(1, 2).flatten(2)
        return layout.to_rows(context), layout.to_rows(alpha.mean(1))


class Transformer(AttendingModel):
    """Pre-norm layers over the words so far and the image.

    Its α is the last layer's attention to the image, averaged over the heads.
    """

    def __init__(self, words: int, shape: Shape, config: SkeletonKeyConfig) -> None:
        super().__init__(shape, config)
        self.embedding = nn.Embedding(words, config.embedding)
        nn.init.normal_(self.embedding.weight, std=config.embedding**-0.5)
        self.widen = nn.Linear(config.embedding, config.hidden)
        self.layers = nn.ModuleList(
            _DecoderLayer(self.channels, config) for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.hidden)
        self.output = OutputLayer(config.hidden, self.embedding, config.tie_embeddings)

    def encode(self, features: Tensor) -> Memory:
        values = self.values(features)
        return Memory(features, values, [layer.project_image(values) for layer in self.layers])  # type: ignore[operator]

    def start(self, memory: Memory, layout: RowLayout) -> State:
        """Its rows are each layer's keys and values of the words so far [rows, 2, N, T, d]."""
        return State(memory, layout, tuple(cross[layout.image, :, :, :0] for cross in memory.keys))

    def step(self, state: State, words: Tensor) -> tuple[Tensor, State]:
        cache = list(state.rows)

        def self_attention(layer: int, qkv: Tensor) -> Tensor:
            cache[layer] = past = torch.cat([cache[layer], qkv[:, 1:, :, None]], dim=3)
            return F.scaled_dot_product_attention(qkv[:, 0, :, None], past[:, 0], past[:, 1])

        time = torch.full_like(words, cache[0].shape[3])
        hidden, _ = self._run(words, time, self_attention, state.memory, state.layout)
        return self.next_logits(hidden, state), state.with_rows(*cache)

    def forward(self, state: State, packed: PackedTokens) -> Trace:
        """Teacher forcing. Only attention among the words sees padding."""
        device = packed.inputs.device
        row, time = to_device(packed.row, device), to_device(packed.time, device)

        def self_attention(_: int, qkv: Tensor) -> Tensor:
            padded = qkv.new_zeros(len(packed.index), len(packed.sizes), *qkv.shape[1:])
            queries, keys, values = padded.index_put((row, time), qkv).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            return attended[row, :, time]

        layout = RowLayout.of(packed.image, state.sequences.images, device)
        hidden, alpha = self._run(packed.inputs, time, self_attention, state.memory, layout)
        before = packed.shifted(torch.zeros_like(hidden[: packed.sizes[0]]), hidden)
        return Trace(packed, state.memory, hidden, hidden, alpha, before)

    def _run(
        self, words: Tensor, time: Tensor, attend: Attend, memory: Memory, layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        x = self.widen(self.dropout(self.embedding(words) * self.embedding.embedding_dim**0.5))
        x = x + _sinusoids(time, x.shape[1]).to(x.dtype)
        for number, (layer, cross) in enumerate(zip(self.layers, memory.keys, strict=True)):
            x, alpha = layer(x, partial(attend, number), cross, layout)
        return self.norm(x), alpha


def _sinusoids(time: Tensor, width: int) -> Tensor:
    """Fixed positions, so that a search may write more words than training saw."""
    half = (width + 1) // 2
    angles = time[:, None] * 1000 ** -(torch.arange(half, device=time.device) / half)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
