"""A transformer in the Skel-LSTM's place: pre-norm layers over the words so far and the image.

Shapes: L locations, H the width, N heads of d = H / N numbers, T words so far.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.generation.search import select_rows
from raycap.models.skeleton_key.attention import AttendingModel, RowLayout
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.output import OutputLayer
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens

Attend = Callable[..., Tensor]  # Self-attention over each row's queries, keys and values.


@dataclass(frozen=True)
class CrossAttentionCache:
    """Each image's keys and values, which all its captions or beams share."""

    values: Tensor  # [images, L, D] v_ij
    layers: list[Tensor]  # [images, 2, N, L, d]


@dataclass(frozen=True)
class TransformerState:
    cross: list[Tensor]  # For each layer, as in CrossAttentionCache.
    cache: list[Tensor]  # For each layer, the words' keys and values [rows, 2, N, T, d].


class _DecoderLayer(nn.Module):
    def __init__(self, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden, config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.from_words = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.query, self.from_image = nn.Linear(width, width), nn.Linear(width, width)
        self.keys_and_values = nn.Linear(channels, 2 * width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        # Halved, as it applies three times in each layer, where an LSTM's applies once.
        self.dropout = nn.Dropout(config.dropout / 2)

    def project_image(self, values: Tensor) -> Tensor:
        both = self.keys_and_values(values).unflatten(-1, (2, self.heads, -1))
        return both.permute(0, 2, 3, 1, 4).contiguous()

    def forward(
        self, x: Tensor, self_attention: Attend, cross: Tensor, layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        """x [rows, H] -> the same, and α [rows, L]."""
        own = self.own(self.norms[0](x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.dropout(self.from_words(self_attention(own).flatten(1)))
        context, alpha = self._cross_attention(self.query(self.norms[1](x)), cross, layout)
        x = x + self.dropout(self.from_image(context))
        return x + self.dropout(self.feed_forward(self.norms[2](x))), alpha

    def _cross_attention(
        self, queries: Tensor, cross: Tensor, layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        """Written out, as the fused kernel does not give α."""
        images, _, heads, _, size = cross.shape
        grid = queries.new_zeros(images * layout.width, heads * size)
        grid = grid.index_copy(0, layout.slot, queries * size**-0.5)
        grid = grid.view(images, layout.width, heads, size).transpose(1, 2)
        alpha = (grid @ cross[:, 0].mT).softmax(-1)  # [images, N, width, L]
        context = (alpha @ cross[:, 1]).transpose(1, 2).reshape(-1, heads * size)
        return context[layout.slot], alpha.mean(1).flatten(0, 1)[layout.slot]


class Transformer(AttendingModel):
    """Its α is the last layer's attention to the image, averaged over the heads."""

    def __init__(self, words: int, shape: tuple[int, int], config: SkeletonKeyConfig) -> None:
        super().__init__(shape, config)
        self.embedding = nn.Embedding(words, config.embedding)
        nn.init.normal_(self.embedding.weight, std=config.embedding**-0.5)
        self.widen = nn.Linear(config.embedding, config.hidden)
        self.layers = nn.ModuleList(
            _DecoderLayer(self.value_size, config) for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.hidden)
        self.output = OutputLayer(config.hidden, self.embedding, config.tie_embeddings)

    def encode(self, features: Tensor) -> CrossAttentionCache:
        values = self._values(features)
        return CrossAttentionCache(values, [layer.project_image(values) for layer in self.layers])  # type: ignore[operator]

    def start(self, cross: CrossAttentionCache) -> TransformerState:
        return TransformerState(cross.layers, [image_kv[:, :, :, :0] for image_kv in cross.layers])

    def step(self, state: TransformerState, words: Tensor) -> tuple[Tensor, TransformerState]:
        cache = list(state.cache)

        def self_attention(layer: int, own: Tensor) -> Tensor:
            cache[layer] = past = torch.cat([cache[layer], own[:, 1:, :, None]], dim=3)
            return F.scaled_dot_product_attention(own[:, 0, :, None], past[:, 0], past[:, 1])

        rows, width = torch.arange(len(words), device=words.device), self._width(state)
        time = torch.full_like(words, cache[0].shape[3])
        layout = RowLayout(rows // width, rows, width)
        hidden, _ = self._run(words, time, self_attention, state.cross, layout)
        return self.output(self.dropout(hidden)), TransformerState(state.cross, cache)

    def reorder(self, state: TransformerState, groups: Tensor, parents: Tensor) -> TransformerState:
        cross = [kv[groups] if len(groups) < len(kv) else kv for kv in state.cross]
        cache = [select_rows(past, self._width(state), groups, parents) for past in state.cache]
        return TransformerState(cross, cache)

    def forward(
        self, cross: CrossAttentionCache, image: Tensor, packed: PackedTokens
    ) -> DecoderOutput:
        """Teacher forcing, as SkelLSTM.forward. Only attention among the words sees padding."""

        def self_attention(_: int, own: Tensor) -> Tensor:
            padded = own.new_zeros(len(image), len(packed.sizes), *own.shape[1:])
            padded = padded.index_put((packed.row, packed.time), own)
            queries, keys, values = padded.permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            return attended[packed.row, :, packed.time]

        layout = RowLayout.of(image[packed.row])
        hidden, alpha = self._run(packed.inputs, packed.time, self_attention, cross.layers, layout)
        steps = hidden.split(packed.sizes)
        earlier = zip([torch.zeros_like(steps[0]), *steps], packed.sizes, strict=False)
        before = [(step[:live], step[:live, :0]) for step, live in earlier]  # It has no cell.
        return DecoderOutput(packed, cross.values, layout.image, hidden, hidden, alpha, before)

    def _run(
        self, words: Tensor, time: Tensor, attend: Attend, cross: list[Tensor], layout: RowLayout
    ) -> tuple[Tensor, Tensor]:
        x = self.widen(self.dropout(self.embedding(words) * self.embedding.embedding_dim**0.5))
        x = x + _sinusoids(time, x.shape[1]).to(x.dtype)
        for number, (layer, image_kv) in enumerate(zip(self.layers, cross, strict=True)):
            x, alpha = layer(x, partial(attend, number), image_kv, layout)
        return self.norm(x), alpha

    @staticmethod
    def _width(state: TransformerState) -> int:
        return len(state.cache[0]) // len(state.cross[0])


def _sinusoids(time: Tensor, width: int) -> Tensor:
    """Fixed positions, so that a search may write more words than training saw."""
    half = (width + 1) // 2
    angles = time[:, None] * 1000 ** -(torch.arange(half, device=time.device) / half)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]
