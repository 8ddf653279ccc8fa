"""How the sequence models hold a batch: without padding, and with one copy of each image.

Indices are worked out on the host, in NumPy, so that a training step never waits for a GPU.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.losses import weighted_sum
from raycap.models.outputs import Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.cosines import WordCosines
from raycap.models.skeleton_key.layers import OutputLayer
from raycap.models.skeleton_key.vocabulary import START


def take(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """tensor[rows], without waiting for a GPU."""
    return tensor.index_select(0, to_device(rows, tensor.device))


@dataclass(frozen=True)
class PackedTokens:
    """The real tokens of padded sequences, time-major with the longest sequences first.

    At each step the live sequences are a prefix of the last step's, so padding costs nothing.
    """

    index: np.ndarray  # [sequences, steps] Where each token went, or PAD.
    row: np.ndarray  # [tokens] The sequence that each token belongs to.
    time: np.ndarray  # [tokens]
    image: np.ndarray  # [tokens]
    sizes: list[int]  # Live sequences at each step.
    inputs: Tensor  # [tokens] The word before, or START.
    targets: Tensor  # [tokens]

    @classmethod
    def of(cls, targets: np.ndarray, image: np.ndarray, device: torch.device) -> Self:
        """targets [sequences, steps] is padded on the right with PAD. image [sequences]."""
        is_real = targets != PAD
        order = np.argsort(-is_real.sum(1), kind="stable")
        time, rank = is_real[order].T.nonzero()
        row = order[rank]
        index = np.full_like(targets, PAD)
        index[row, time] = np.arange(len(row))
        inputs = np.where(time > 0, targets[row, time - 1], START)
        on_device = to_device(np.stack([inputs, targets[row, time]]), device)
        return cls(index, row, time, image[row], np.bincount(time).tolist(), *on_device)

    @property
    def order(self) -> np.ndarray:
        """The sequences, longest first."""
        return self.row[: self.sizes[0]]

    def shifted(self, first: Tensor, values: Tensor) -> Tensor:
        """For each token, the `values` of the token before it, or else its sequence's `first`."""
        later = slice(self.sizes[0], None)
        return torch.cat([first, take(values, self.index[self.row[later], self.time[later] - 1])])


@dataclass(frozen=True)
class RowLayout:
    """Which image each row describes, and where the row sits in a grid of [images, width].

    In that grid, one matrix product serves all rows of an image.
    """

    image: Tensor  # [rows]
    slot: Tensor  # [rows] image * width + the row's place among those of its image
    images: int
    width: int

    @classmethod
    def of(cls, image: np.ndarray, images: int, device: torch.device) -> Self:
        place = places_in_groups(image)
        width = int(place.max()) + 1
        rows, slot = to_device(np.stack([image, image * width + place]), device)
        return cls(rows, slot, images, width)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, image=self.image[rows], slot=self.slot[rows])

    def repeat(self, count: int) -> Self:
        """The layout with `count` adjacent rows in the place of each."""
        slot = self.slot[:, None] * count + torch.arange(count, device=self.slot.device)
        image = self.image.repeat_interleave(count)
        return replace(self, image=image, slot=slot.flatten(), width=self.width * count)

    def by_image(self, rows: Tensor) -> Tensor:
        """[rows, n] -> [images, width, n], padded with zeros."""
        grid = rows.new_zeros(self.images * self.width, rows.shape[1])
        return grid.index_copy(0, self.slot, rows).view(self.images, self.width, -1)

    def to_rows(self, grid: Tensor) -> Tensor:
        """[images, width, n] -> [rows, n]."""
        return grid.flatten(0, 1).index_select(0, self.slot)


def places_in_groups(group: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones are in its group."""
    order = np.argsort(group, kind="stable")
    places = np.empty_like(group)
    places[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return places


@dataclass(frozen=True)
class Memory:
    """What a skeleton model makes of some images before it writes."""

    features: Tensor  # [images, L, channels] The encoder's, layer-normalised.
    values: Tensor  # [images, L, D] v_ij
    keys: Any = None  # What its attention compares with, made from the values.
    topics: Any = None  # Only for paragraphs.

    @property
    def embeddings(self) -> Tensor:
        """[images, channels] Of the whole images, if the encoder gives them."""
        return self.features[:, -1]


@dataclass(frozen=True)
class State:
    """A sequence model between two steps. Each sequence has equally many rows, its hypotheses."""

    memory: Any  # What all rows share.
    sequences: RowLayout
    rows: tuple[Tensor, ...]  # Each has a row for each hypothesis, such as h_t and c_t.
    cosines: Any = None  # [images, V] With `word_cosines`.

    @property
    def width(self) -> int:
        return len(self.rows[0]) // len(self.sequences.image)

    @property
    def layout(self) -> RowLayout:
        return self.sequences.repeat(self.width)

    def with_rows(self, *rows: Tensor) -> Self:
        return replace(self, rows=rows)


@dataclass(frozen=True)
class Trace:
    """A skeleton model's teacher-forced pass, with a row for each token of `packed`."""

    packed: PackedTokens
    memory: Memory
    hidden: Tensor  # [tokens, H] h_t, which emits the target.
    readout: Tensor  # [tokens, H] What the output layer reads: h_t, or more with a deep output.
    alpha: Tensor  # [tokens, L] The pre-word α. Without attention, L is 0.
    hidden_before: Tensor  # [tokens, H] h_{t-1}
    cell_before: Any = None  # [tokens, H] c_{t-1}, from the Skel-LSTM only.


@dataclass(frozen=True)
class SkeletonWords:
    """What an attribute decoder is told of some skeletons."""

    first_inputs: Tensor  # [words, E] Eq. 5 for each word, in reading order.
    lengths: np.ndarray  # [skeletons] In words.
    image: np.ndarray  # [skeletons]
    values: Tensor  # [images, L, D] v_ij, or [images, 0] if it does not attend to them.
    embeddings: Tensor  # [images, channels] For `word_cosines`.

    @property
    def first_word(self) -> Tensor:
        return to_device(self.lengths.cumsum() - self.lengths, self.values.device)

    @property
    def layout(self) -> RowLayout:
        return RowLayout.of(self.image, len(self.values), self.values.device)

    def __getitem__(self, skeletons: np.ndarray) -> "SkeletonWords":
        """Those skeletons, whose numbers must ascend."""
        skeleton_of_word = np.arange(len(self.lengths)).repeat(self.lengths)
        inputs = take(self.first_inputs, np.flatnonzero(np.isin(skeleton_of_word, skeletons)))
        lengths, image = self.lengths[skeletons], self.image[skeletons]
        return replace(self, first_inputs=inputs, lengths=lengths, image=image)

    def apart(self) -> Self:
        """Each word as a skeleton by itself."""
        image = self.image.repeat(self.lengths)
        return replace(self, lengths=np.ones_like(image), image=image)


class LanguageModel(nn.Module):
    """A model with a `State`, which the searches can drive, and an output layer."""

    dropout: nn.Dropout
    output: OutputLayer

    def __init__(self) -> None:
        super().__init__()
        self.cosines: WordCosines | None = None  # The decoder adds them, with `word_cosines`.

    def with_cosines(self, state: State, embeddings: Tensor) -> State:
        """A search's first state, with the cosines that all its steps share."""
        return replace(state, cosines=self.cosines(embeddings)) if self.cosines else state

    def next_logits(self, readout: Tensor, state: State) -> Tensor:
        """In a search: readout [rows, H] -> [rows, V]."""
        logits = self.output(readout)
        if self.cosines:
            logits += self.cosines.gated(readout, state.cosines[state.layout.image])
        return logits

    def logits(self, readout: Tensor, memory: Memory, image: np.ndarray) -> Tensor:
        """In teacher forcing: readout [tokens, ..., H] -> [tokens, ..., V]."""
        logits, added = self.output(readout), self._cosine_term(readout, memory, image)
        return logits if added is None else logits + added

    def reorder(self, state: State, groups: Tensor, parents: Tensor) -> State:
        kept = (groups[:, None] * state.width + parents).flatten()
        rows = tuple(x.index_select(0, kept) for x in state.rows)
        return replace(state, sequences=state.sequences[groups], rows=rows)

    def loss(
        self,
        readout: Tensor,
        memory: Memory,
        image: np.ndarray,
        targets: Tensor,
        weights: np.ndarray,
        smoothing: float,
    ) -> tuple[Tensor, int]:
        """The tokens' cross-entropies summed with those weights, and the number of tokens."""
        added = self._cosine_term(readout, memory, image)
        losses = self.output.losses(self.dropout(readout), targets, smoothing, added)
        return weighted_sum(losses, weights), len(losses)

    def _cosine_term(self, readout: Tensor, memory: Memory, image: np.ndarray) -> Tensor | None:
        if not self.cosines:
            return None
        cosines = take(self.cosines(memory.embeddings), image)
        return self.cosines.gated(readout, cosines[:, None] if readout.ndim == 3 else cosines)


def grid_cells(locations: int) -> int:
    """With `encoder.pooled`, one more location follows the square grid: the image's embedding."""
    square = math.isqrt(locations) ** 2
    return square if locations == square + 1 else locations


class AttendingModel(LanguageModel):
    """A model that attends to v_ij. In the paper, those are the encoder's features as they are."""

    def __init__(self, shape: Shape, config: SkeletonKeyConfig) -> None:
        super().__init__()
        locations, channels = shape
        self.cells = grid_cells(locations)
        self.channels = config.projection or channels  # D
        self.project: nn.Module = nn.Identity()
        if config.projection:
            self.project = nn.Sequential(nn.Linear(channels, self.channels), nn.ReLU())
        self.positions = None
        if config.positions:
            self.positions = nn.Parameter(0.1 * torch.randn(self.cells, self.channels))
        self.from_embedding = nn.Linear(channels, self.channels) if locations > self.cells else None
        self.dropout = nn.Dropout(config.dropout)

    def values(self, features: Tensor) -> Tensor:
        """v_ij [images, L, D]: each cell, projected, plus the image's embedding and a position."""
        values = self.dropout(self.project(features[:, : self.cells]))
        if self.from_embedding:
            values = values + self.from_embedding(self.dropout(features[:, self.cells :]))
        return values if self.positions is None else values + self.positions
