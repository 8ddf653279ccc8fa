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

from raycap.data.cache import Block, Samples, with_readers
from raycap.data.cache.files import BLOCK_ROWS
from raycap.data.loader.pixels import PixelLoader

LANES = 8
# A task reads the blocks at both of its ends whole, so a longer one wastes less.
_MOST_BLOCKS_A_LANE = 4
_TASK_BYTES = 64 << 20


@dataclass(frozen=True)
class BatchLayout:
    images: int
    batch_size: int

    @property
    def steps(self) -> int:
        return -(-self.images // self.batch_size)

    def positions(self, step: int, slots: np.ndarray) -> np.ndarray:
        """The places in the sequence of the images in those slots of that step's batch."""
        size, full_steps = self.batch_size, self.steps - 1
        in_last = self.images - full_steps * size
        edges = np.arange(LANES + 1) * size // LANES  # The first slot of each lane.
        lane_starts = full_steps * edges + np.minimum(edges, in_last)
        slots = slots[slots < in_last] if step == full_steps else slots
        lane = np.searchsorted(edges, slots, side="right") - 1
        return lane_starts[lane] + step * np.diff(edges)[lane] + slots - edges[lane]


@dataclass(frozen=True)
class ReadTask:
    """Consecutive steps of one worker. It names no single image, so a whole epoch's are small."""

    blocks: dict[int, Block]  # By their number in the epoch's order.
    starts: list[int]  # The first position of each in the sequence.
    lanes: BatchLayout
    steps: range
    slots: range
    seed: tuple[int, int]

    def read(self, pixels: PixelLoader | None = None) -> Iterator[Samples | None]:
        """The images of each step, or None where this worker has none."""
        steps = [self.lanes.positions(step, np.array(self.slots, int)) for step in self.steps]
        wanted, loaded = np.concatenate(steps), {}
        readers = with_readers(self.blocks.values())
        for number, start, (block, reader) in zip(self.blocks, self.starts, readers, strict=True):
            places = wanted[(start <= wanted) & (wanted < start + block.count)]
            shuffle = np.random.default_rng([*self.seed, number + 1]).permutation(block.count)
            chosen = shuffle[places - start].tolist()
            rows = pixels.read(block, chosen) if pixels else block.read(reader)
            for place, row in zip(places.tolist(), itertools.count() if pixels else chosen):  # noqa: B905
                loaded[place] = rows.parsed[row], rows.features[row]
        for places in steps:
            step = [loaded[place] for place in places.tolist()]
            yield Samples([x for x, _ in step], np.stack([x for _, x in step])) if step else None


@dataclass(frozen=True)
class EpochSampler:
    blocks: list[Block]  # In this epoch's order.
    starts: np.ndarray  # Each block's first position in the sequence, and then its length.
    lanes: BatchLayout
    seed: tuple[int, int]

    @classmethod
    def of(cls, blocks: list[Block], batch_size: int, seed: int, epoch: int) -> Self:
        shards = [list(group) for _, group in itertools.groupby(blocks, lambda block: block.files)]
        permutation = np.random.default_rng([seed, epoch]).permutation(len(shards))
        ordered = [block for shard in permutation for block in shards[shard]]
        starts = np.cumsum([0, *(block.count for block in ordered)])
        return cls(ordered, starts, BatchLayout(int(starts[-1]), batch_size), (seed, epoch))

    @property
    def steps(self) -> int:
        return self.lanes.steps

    def tasks(
        self,
        rank: int,
        workers: int,
        first_step: int = 0,
        live: bool = False,
        image_bytes: int = _TASK_BYTES,
    ) -> list[ReadTask]:
        """This worker's share of the steps from `first_step`, in pieces of a few blocks a lane."""
        size = self.lanes.batch_size
        slots = np.array_split(np.arange(size), workers)[rank]
        # Images are read one by one and are slow to decode, so short pieces spread them better.
        images = BLOCK_ROWS * (workers if live else min(LANES, size))
        if not live:
            images *= min(max(_TASK_BYTES // (images * image_bytes), 1), _MOST_BLOCKS_A_LANE)
        length = max(images // size, 1)
        firsts = range(first_step, self.steps, length)
        return [self._task(range(s, min(s + length, self.steps)), slots) for s in firsts]

    def _task(self, steps: range, slots: np.ndarray) -> ReadTask:
        places = np.concatenate([self.lanes.positions(step, slots) for step in steps])
        numbers = np.unique(np.searchsorted(self.starts, places, side="right") - 1)
        blocks = {number: self.blocks[number] for number in numbers.tolist()}
        mine = range(slots[0], slots[-1] + 1) if len(slots) else range(0)
        return ReadTask(blocks, self.starts[numbers].tolist(), self.lanes, steps, mine, self.seed)
