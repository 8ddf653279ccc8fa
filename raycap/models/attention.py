"""Soft attention (Eqs. 1 and 2). All captions or beams of an image share its features."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Slots:
    """Where rows sit in a grid of [images, width], for images with unequal numbers of rows."""

    image: Tensor  # [rows]
    slot: Tensor  # [rows] image * width + the row's place among those of its image
    width: int

    @classmethod
    def of(cls, image: Tensor) -> "Slots":
        counts = image.bincount()
        order = image.argsort(stable=True)
        place = torch.empty_like(image)
        firsts = counts.cumsum(0) - counts
        place[order] = torch.arange(len(image), device=image.device) - firsts[image[order]]
        width = int(counts.max())
        return cls(image, image * width + place, width)

    def first(self, rows: int) -> "Slots":
        return Slots(self.image[:rows], self.slot[:rows], self.width)


def weighted_sum(alpha: Tensor, values: Tensor, slots: Slots) -> Tensor:
    """Eq. 2 as one product per image: alpha [rows, L], values [images, L, D] -> [rows, D]."""
    images, locations, _ = values.shape
    grid = alpha.new_zeros(images * slots.width, locations).index_copy(0, slots.slot, alpha)
    sums = grid.view(images, slots.width, locations) @ values
    return sums.flatten(0, 1).index_select(0, slots.slot)


class SoftAttention(nn.Module):
    """Eq. 1: α = softmax(w · tanh(W_v v + W_h h)). W_v v is computed once an image."""

    def __init__(self, channels: int, hidden: int, size: int) -> None:
        super().__init__()
        self.keys = nn.Linear(channels, size)
        self.query = nn.Linear(hidden, size, bias=False)
        self.score = nn.Linear(size, 1, bias=False)

    def ragged(self, keys: Tensor, hidden: Tensor, image: Tensor) -> Tensor:
        """keys [images, L, A], hidden [rows, H], image [rows] -> α [rows, L]."""
        return self._weights(keys.index_select(0, image).add_(self.query(hidden)[:, None]))

    def regular(self, keys: Tensor, hidden: Tensor) -> Tensor:
        """The same for equally many adjacent rows an image -> α [images, width, L]."""
        queries = self.query(hidden).view(len(keys), -1, 1, keys.shape[-1])
        return self._weights(keys[:, None] + queries)

    def _weights(self, summed: Tensor) -> Tensor:
        return self.score(summed.tanh_()).squeeze(-1).softmax(-1)
