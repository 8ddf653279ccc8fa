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
# e^80 fits a float. It limits k and q to ±40, ten times what saturates tanh.
_LARGEST_EXPONENT = 80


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
    """Eq. 1: α = softmax(w · tanh(k + q)), with k = W_v v and q = W_h h.

    tanh(k + q) = 2 / (1 + e^−2k e^−2q) − 1. So each of the many pairs costs a division, and the
    exponentials are taken once an image and once a row. The softmax ignores the −1.
    """

    def __init__(self, channels: int, hidden: int, size: int) -> None:
        super().__init__()
        self.keys = nn.Linear(channels, size)
        self.query = nn.Linear(hidden, size, bias=False)
        self.score = nn.Linear(size, 1, bias=False)

    def encode(self, values: Tensor) -> Tensor:
        """The `keys` that the other methods take: e^−2k [images, L, A]."""
        return _exponential(self.keys(values))

    def forward(self, keys: Tensor, queries: Tensor, image: Tensor) -> Tensor:
        """q [rows, A], image [rows] -> α [rows, L]."""
        weight = 2 * self.score.weight[0].to(keys.dtype)
        return _Energies.apply(keys, _exponential(queries), weight, image).softmax(-1)

    def for_beams(self, keys: Tensor, hidden: Tensor) -> Tensor:
        """The same from h, for equally many adjacent rows an image -> α [images, width, L]."""
        width, queries = len(hidden) // len(keys), self.query(hidden)
        if torch.is_grad_enabled():
            image = torch.arange(len(hidden), device=keys.device) // width
            return self(keys, queries, image).unflatten(0, (-1, width))
        queries = _exponential(queries).view(len(keys), width, 1, -1)
        one, weight = keys.new_ones(()), 2 * self.score.weight[0].to(keys.dtype)
        energies = [
            torch.addcmul(one, keys[some, None], queries[some]).reciprocal_() @ weight
            for some in pieces(len(keys), _CACHED_NUMBERS // (width * keys[0].numel()), keys.device)
        ]
        return torch.cat(energies).softmax(-1)


def _exponential(x: Tensor) -> Tensor:
    return (-2 * x).clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp().to(x.dtype)


class _Energies(torch.autograd.Function):
    """The [rows, L, A] fractions are never whole in memory: the backward pass makes them again."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, weight: Tensor, image: Tensor) -> Tensor:
        ctx.save_for_backward(keys, queries, weight, image)
        return torch.cat([squashed @ weight for _, squashed in _fractions(keys, queries, image)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        keys, queries, weight, image = ctx.saved_tensors
        by_key, by_query, by_weight = torch.zeros_like(keys), [], torch.zeros_like(weight)
        for rows, squashed in _fractions(keys, queries, image):
            by_weight.addmv_(squashed.flatten(0, 1).T, gradient[rows].flatten())
            slope = torch.ops.aten.sigmoid_backward(gradient[rows, :, None], squashed)
            by_key.index_add_(0, image[rows], slope)
            by_query.append(slope.sum(1))
        by_queries = torch.cat(by_query).mul_(-weight).div_(queries)
        return by_key.mul_(-weight).div_(keys), by_queries, by_weight, None


def _fractions(keys: Tensor, queries: Tensor, image: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """1 / (1 + e^−2k e^−2q) [rows, L, A], some rows at a time."""
    one = keys.new_ones(())
    for rows in pieces(len(image), _CACHED_NUMBERS // keys[0].numel(), keys.device):
        chosen = keys.index_select(0, image[rows])
        yield rows, torch.addcmul(one, chosen, queries[rows, None], out=chosen).reciprocal_()
