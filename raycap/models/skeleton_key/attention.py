"""Soft attention (Eqs. 1 and 2). All captions or beams of an image share its features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raycap.models.devices import pieces
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.sequence import LanguageModel

# Eq. 1 makes L × A numbers for each row. A CPU takes as many at a time as stay in its cache.
_CACHED_NUMBERS = 1 << 19


@dataclass(frozen=True)
class RowLayout:
    """Where rows sit in a grid of [images, width], for images with unequal numbers of rows."""

    image: Tensor  # [rows]
    slot: Tensor  # [rows] image * width + the row's place among those of its image
    width: int

    @classmethod
    def of(cls, image: Tensor) -> "RowLayout":
        counts = image.bincount()
        order = image.argsort(stable=True)
        place = torch.empty_like(image)
        firsts = counts.cumsum(0) - counts
        place[order] = torch.arange(len(image), device=image.device) - firsts[image[order]]
        width = int(counts.max())
        return cls(image, image * width + place, width)

    def first(self, rows: int) -> "RowLayout":
        return RowLayout(self.image[:rows], self.slot[:rows], self.width)


def weighted_sum(alpha: Tensor, values: Tensor, layout: RowLayout) -> Tensor:
    """Eq. 2 as one product per image: alpha [rows, L], values [images, L, D] -> [rows, D]."""
    images, locations, _ = values.shape
    grid = alpha.new_zeros(images * layout.width, locations).index_copy(0, layout.slot, alpha)
    sums = grid.view(images, layout.width, locations) @ values
    return sums.flatten(0, 1).index_select(0, layout.slot)


def grid_cells(locations: int) -> int:
    """With `encoder.pooled`, one more location follows the square grid: the image's embedding."""
    square = math.isqrt(locations) ** 2
    return square if locations == square + 1 else locations


class AttendingModel(LanguageModel):
    """It looks at v_ij: the features after their projection, each with the image's embedding."""

    def __init__(self, shape: tuple[int, int], config: SkeletonKeyConfig) -> None:
        super().__init__()
        self.cells, channels = grid_cells(shape[0]), shape[1]
        self.value_size = config.projection or channels
        self.project: nn.Module = nn.Identity()
        if config.projection:
            self.project = nn.Sequential(nn.Linear(channels, self.value_size), nn.ReLU())
        self.positions = None
        if config.positions:
            self.positions = nn.Parameter(torch.empty(self.cells, self.value_size))
            nn.init.normal_(self.positions).data.mul_(0.1)
        self.from_embedding = (
            nn.Linear(channels, self.value_size) if shape[0] > self.cells else None
        )
        self.dropout = nn.Dropout(config.dropout)

    def _values(self, features: Tensor) -> Tensor:
        values = self.dropout(self.project(features[:, : self.cells]))
        if self.from_embedding:
            values = values + self.from_embedding(self.dropout(features[:, self.cells :]))
        return values if self.positions is None else values + self.positions


class SoftAttention(nn.Module):
    """Eq. 1: α = softmax(w · tanh(W_v v + W_h h)). W_v v is computed once an image."""

    def __init__(self, channels: int, hidden: int, size: int) -> None:
        super().__init__()
        self.keys = nn.Linear(channels, size)
        self.query = nn.Linear(hidden, size, bias=False)
        self.score = nn.Linear(size, 1, bias=False)

    def forward(self, keys: Tensor, queries: Tensor, image: Tensor) -> Tensor:
        """keys [images, L, A], queries [rows, A], image [rows] -> α [rows, L]."""
        weight = self.score.weight[0].to(keys.dtype)
        return _Energies.apply(keys, queries, weight, image).softmax(-1)

    def for_beams(self, keys: Tensor, hidden: Tensor) -> Tensor:
        """The same from h, for equally many adjacent rows an image -> α [images, width, L]."""
        width = len(hidden) // len(keys)
        image = torch.arange(len(hidden), device=keys.device) // width
        return self(keys, self.query(hidden), image).unflatten(0, (-1, width))


class _Energies(torch.autograd.Function):
    """w · tanh(k + q), plus a constant that the softmax ignores.

    tanh x = 2 sigmoid(2x) − 1, and a CPU's sigmoid is three times as fast as its tanh. The
    [rows, L, A] sigmoids are never whole in memory: the backward pass computes them again.
    """

    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, weight: Tensor, image: Tensor) -> Tensor:
        ctx.save_for_backward(keys, queries, weight, image)
        return 2 * torch.cat([squashed @ weight for _, squashed in _sigmoids(keys, queries, image)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        keys, queries, weight, image = ctx.saved_tensors
        by_key, by_query, by_weight = torch.zeros_like(keys), [], torch.zeros_like(weight)
        for rows, squashed in _sigmoids(keys, queries, image):
            by_weight.addmv_(squashed.flatten(0, 1).T, gradient[rows].flatten())
            slope = torch.ops.aten.sigmoid_backward(gradient[rows, :, None], squashed)
            by_key.index_add_(0, image[rows], slope)
            by_query.append(slope.sum(1))
        return by_key.mul_(4 * weight), torch.cat(by_query).mul_(4 * weight), 2 * by_weight, None


def _sigmoids(keys: Tensor, queries: Tensor, image: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """sigmoid(2k + 2q) [rows, L, A], some rows at a time."""
    doubled = 2 * queries[:, None]
    for rows in pieces(len(image), _CACHED_NUMBERS // keys[0].numel(), keys.device):
        chosen = keys.index_select(0, image[rows])
        yield rows, torch.add(doubled[rows], chosen, alpha=2, out=chosen).sigmoid_()
