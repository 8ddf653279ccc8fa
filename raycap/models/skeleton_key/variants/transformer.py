"""A transformer in the Skel-LSTM's place: pre-norm layers over the words so far and the image.

Shapes: L locations, H the width, N heads of d = H / N numbers, T words so far.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.devices import to_device
from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.layers import OutputLayer
from raycap.models.skeleton_key.sequences import (
    AttendingModel,
    Memory,
    PackedTokens,
    RowLayout,
    State,
    Trace,
)

Attend = Callable[..., Tensor]  # Self-attention over each row's queries, keys and values.


class _DecoderLayer(nn.Module):
    def __init__(self, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden, config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own = nn.Linear(width, 3 * width)  # Self-attention's queries, keys and values.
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
    """Its α is the last layer's attention to the image, averaged over the heads."""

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
        return self.output(hidden), state.with_rows(*cache)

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
