"""The order of training images: a pure function of seed and epoch, for any number of workers.

The shards are permuted and laid end to end, with the images of each block shuffled. That sequence
is cut into lanes, and each lane fills its own slots of every global batch. So a batch mixes several
shards, a reader holds about one block a lane, and a worker reads only the lanes of its own slots.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from raycap.data.index import Block, Rows
from raycap.data.photos import Photos
from raycap.data.prepared import BLOCK_ROWS

LANES = 8


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of one worker, with all that it takes to read them elsewhere."""

    blocks: dict[int, Block]
    picks: np.ndarray  # [images, 2] The block and row of each.
    sizes: list[int]  # Images in each step.

    def read(self, photos: Photos | None = None) -> Iterator[Rows | None]:
        """The images of each step, or None where this worker has none."""
        loaded = {}
        for number, block in self.blocks.items():
            wanted = self.picks[self.picks[:, 0] == number, 1].tolist()
            rows = photos.read(block, wanted) if photos else block.read()
            for place, row in enumerate(wanted if photos else range(block.count)):
                loaded[number, row] = rows.parsed[place], rows.features[place]
        for picks in np.split(self.picks, np.cumsum(self.sizes)[:-1]):
            step = [loaded[block, row] for block, row in picks.tolist()]
            yield Rows([x for x, _ in step], np.stack([x for _, x in step])) if step else None


@dataclass(frozen=True)
class Order:
    blocks: list[Block]  # In this epoch's order.
    starts: np.ndarray  # Each block's first position in the sequence, and then its length.
    batch_size: int
    seed: int
    epoch: int

    @classmethod
    def of(cls, blocks: list[Block], batch_size: int, seed: int, epoch: int) -> Self:
        shards = [list(group) for _, group in itertools.groupby(blocks, lambda block: block.files)]
        permutation = np.random.default_rng([seed, epoch]).permutation(len(shards))
        ordered = [block for shard in permutation for block in shards[shard]]
        starts = np.cumsum([0, *(block.count for block in ordered)])
        return cls(ordered, starts, batch_size, seed, epoch)

    @property
    def steps(self) -> int:
        return -(-int(self.starts[-1]) // self.batch_size)

    def stretches(
        self, rank: int, workers: int, first_step: int = 0, live: bool = False
    ) -> list[Stretch]:
        """This worker's share of the steps from `first_step`, in pieces of about a block a lane."""
        slots = np.array_split(np.arange(self.batch_size), workers)[rank]
        # Photos are read one by one and are slow to decode, so short pieces spread them better.
        lanes = workers if live else min(LANES, self.batch_size)
        length = max(BLOCK_ROWS * lanes // self.batch_size, 1)
        firsts = range(first_step, self.steps, length)
        return [self._stretch(range(s, min(s + length, self.steps)), slots) for s in firsts]

    def _stretch(self, steps: range, slots: np.ndarray) -> Stretch:
        positions = [self._positions(step, slots) for step in steps]
        joined = np.concatenate(positions)
        block = np.searchsorted(self.starts, joined, side="right") - 1
        row = joined - self.starts[block]
        numbers = np.unique(block).tolist()
        for number in numbers:
            shuffle = np.random.default_rng([self.seed, self.epoch, number + 1])
            inside = block == number
            row[inside] = shuffle.permutation(self.blocks[number].count)[row[inside]]
        blocks = {number: self.blocks[number] for number in numbers}
        return Stretch(blocks, np.stack([block, row], axis=1), list(map(len, positions)))

    def _positions(self, step: int, slots: np.ndarray) -> np.ndarray:
        """The places in the sequence of the images in those slots of that step's batch."""
        size, full_steps = self.batch_size, self.steps - 1
        in_last = int(self.starts[-1]) - full_steps * size
        edges = np.arange(LANES + 1) * size // LANES  # The first slot of each lane.
        lane_starts = full_steps * edges + np.minimum(edges, in_last)
        slots = slots[slots < in_last] if step == full_steps else slots
        lane = np.searchsorted(edges, slots, side="right") - 1
        return lane_starts[lane] + step * np.diff(edges)[lane] + slots - edges[lane]
