"""The order of an epoch's images, which is a pure function of the seed and the epoch.

The shards are permuted and laid end to end, with the images of each block shuffled. That sequence
is cut into partitions, each of which fills a fixed range of slots in every global batch. So a batch
mixes several shards and is the same for any number of workers, while a worker reads only the
partitions of its slots.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from raycap.data.cache import Block

PARTITIONS = 8


@dataclass(frozen=True)
class BatchLayout:
    """Which position of an epoch's sequence of images goes into which slot of which batch."""

    images: int
    batch_size: int

    @property
    def steps(self) -> int:
        return math.ceil(self.images / self.batch_size)

    def positions(self, steps: range, slots: np.ndarray) -> np.ndarray:
        """[steps, slots] The position of each image. The short last batch has -1 in empty slots."""
        last_step = self.steps - 1
        last_size = self.images - last_step * self.batch_size
        edges = np.arange(PARTITIONS + 1) * self.batch_size // PARTITIONS  # Their first slots.
        starts = last_step * edges + np.minimum(edges, last_size)  # Their first positions.
        partition = np.searchsorted(edges, slots, side="right") - 1
        step = np.array(steps)[:, None]
        positions = starts[partition] + step * np.diff(edges)[partition] + slots - edges[partition]
        return np.where((step == last_step) & (slots >= last_size), -1, positions)


@dataclass(frozen=True)
class EpochSampler:
    blocks: list[Block]  # In this epoch's order.
    starts: np.ndarray  # Each block's first position in the sequence, and then its length.
    layout: BatchLayout
    seed: tuple[int, int]

    @classmethod
    def of(cls, blocks: list[Block], batch_size: int, seed: int, epoch: int) -> Self:
        shards = [list(group) for _, group in itertools.groupby(blocks, lambda block: block.files)]
        permutation = np.random.default_rng([seed, epoch]).permutation(len(shards))
        ordered = [block for shard in permutation for block in shards[shard]]
        starts = np.cumsum([0, *(block.count for block in ordered)])
        return cls(ordered, starts, BatchLayout(int(starts[-1]), batch_size), (seed, epoch))

    def tasks(
        self, rank: int, workers: int, first_step: int = 0, images: int = 1024
    ) -> list["ReadTask"]:
        """A worker's share of the steps from `first_step`, in tasks of about that many images."""
        slots = np.array_split(np.arange(self.layout.batch_size), workers)[rank]
        length = max(images // max(len(slots), 1), 1)
        steps = range(first_step, self.layout.steps)
        return [self._task(steps[n : n + length], slots) for n in range(0, len(steps), length)]

    def _task(self, steps: range, slots: np.ndarray) -> "ReadTask":
        positions = self.layout.positions(steps, slots)
        numbers = np.unique(np.searchsorted(self.starts, positions[positions >= 0], "right") - 1)
        blocks = {number: self.blocks[number] for number in numbers.tolist()}
        return ReadTask(blocks, self.starts[numbers].tolist(), self.layout, steps, slots, self.seed)


@dataclass(frozen=True)
class ReadTask:
    """Consecutive steps of one worker. It names no single image, so a whole epoch's are small."""

    blocks: dict[int, Block]  # By their number in the epoch's order.
    starts: list[int]  # The first position of each in the sequence.
    layout: BatchLayout
    steps: range
    slots: np.ndarray
    seed: tuple[int, int]

    def sizes(self) -> np.ndarray:
        """How many images this worker has in each step."""
        return np.count_nonzero(self.layout.positions(self.steps, self.slots) >= 0, axis=1)

    def selections(self) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """Each block, which of its images are wanted, and their places among the task's images."""
        positions = self.layout.positions(self.steps, self.slots)
        positions = positions[positions >= 0]
        places = np.argsort(positions)
        ascending = positions[places]
        for (number, block), start in zip(self.blocks.items(), self.starts, strict=True):
            first, stop = np.searchsorted(ascending, [start, start + block.count])
            shuffle = np.random.default_rng([*self.seed, number + 1]).permutation(block.count)
            yield block, shuffle[ascending[first:stop] - start], places[first:stop]
