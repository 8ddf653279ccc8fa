"""From the cache to training batches, in an order that is a pure function of seed and epoch.

The shards are permuted and laid end to end, with the images of each block shuffled. That sequence
is cut into partitions, each of which fills a fixed range of slots in every global batch. So a batch
mixes several shards and is the same for any number of workers, while a worker reads only the
partitions of its slots, and holds about one block of each.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from raycap.data.batching import MAX_BATCH_BYTES, bounded_batches
from raycap.data.cache import Block, CachedSample, Samples, with_readers
from raycap.data.cache.files import BLOCK_ROWS
from raycap.data.samples import BadSample, Sample
from raycap.data.shards import Shard, read_shard
from raycap.errors import RaycapError
from raycap.storage import Location, stable_hash, thread_map
from raycap.text.decompose import Decomposition, ParsedCaption

PARTITIONS = 8
# A task reads the blocks at both of its ends whole, so a longer one wastes less.
_MAX_BLOCKS_PER_PARTITION = 4
_TASK_BYTES = 64 << 20
_PLACEHOLDER = ParsedCaption(Decomposition.flat([""]))

# From each image's captions to targets. It is pickled for the readers, and should need no torch.
Collator = Callable[[Sequence[Sequence[ParsedCaption]]], Any]
# From an image file or a PIL image to an encoder's input. With `random=`, it may augment.
Transform = Callable[..., np.ndarray]


@dataclass(frozen=True)
class BatchLayout:
    """Which position of an epoch's sequence of images goes into which slot of which batch."""

    images: int
    batch_size: int

    @property
    def steps(self) -> int:
        return math.ceil(self.images / self.batch_size)

    def positions(self, step: int, slots: np.ndarray) -> np.ndarray:
        """The positions in the sequence of the images in those slots of that step's batch."""
        last_step = self.steps - 1
        last_size = self.images - last_step * self.batch_size
        if step == last_step:
            slots = slots[slots < last_size]
        edges = np.arange(PARTITIONS + 1) * self.batch_size // PARTITIONS  # Their first slots.
        starts = last_step * edges + np.minimum(edges, last_size)  # Their first positions.
        partition = np.searchsorted(edges, slots, side="right") - 1
        return starts[partition] + step * np.diff(edges)[partition] + slots - edges[partition]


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
        self,
        rank: int,
        workers: int,
        first_step: int = 0,
        live: bool = False,
        image_bytes: int = _TASK_BYTES,
    ) -> list["ReadTask"]:
        """A worker's share of the steps from `first_step`, in tasks of a few blocks a partition."""
        batch_size = self.layout.batch_size
        slots = np.array_split(np.arange(batch_size), workers)[rank]
        if live:  # Images are read one by one and are slow to decode, so short tasks spread better.
            images = BLOCK_ROWS * workers
        else:
            images = BLOCK_ROWS * min(PARTITIONS, batch_size)
            images *= min(max(_TASK_BYTES // (images * image_bytes), 1), _MAX_BLOCKS_PER_PARTITION)
        length = max(images // batch_size, 1)
        steps = range(first_step, self.layout.steps)
        return [self._task(steps[n : n + length], slots) for n in range(0, len(steps), length)]

    def _task(self, steps: range, slots: np.ndarray) -> "ReadTask":
        positions = np.concatenate([self.layout.positions(step, slots) for step in steps])
        numbers = np.unique(np.searchsorted(self.starts, positions, side="right") - 1)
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

    def read(self, pixels: "PixelLoader | None" = None) -> Iterator[Samples | None]:
        """The images of each step, or None where this worker has none."""
        by_step = [self.layout.positions(step, self.slots) for step in self.steps]
        wanted = np.concatenate(by_step)
        loaded = {}
        readers = with_readers(self.blocks.values())
        for number, start, (block, reader) in zip(self.blocks, self.starts, readers, strict=True):
            positions = wanted[(start <= wanted) & (wanted < start + block.count)]
            shuffle = np.random.default_rng([*self.seed, number + 1]).permutation(block.count)
            rows = shuffle[positions - start].tolist()
            # Pixels are read for just those rows, and features for the whole block.
            samples = pixels.read(block, rows) if pixels else block.read(reader)
            taken = range(len(rows)) if pixels else rows
            for position, row in zip(positions.tolist(), taken, strict=True):
                loaded[position] = samples.parsed[row], samples.features[row]
        for positions in by_step:
            step = [loaded[position] for position in positions.tolist()]
            yield Samples([x for x, _ in step], np.stack([x for _, x in step])) if step else None


@dataclass(frozen=True)
class Batch:
    """Features once an image, and all its captions as the model's targets."""

    features: np.ndarray  # fp16 [images, L, D], or in a live phase uint8 [images, S, S, 3].
    targets: Any
    weight: float = 1.0  # 0 for a placeholder.
    references: list[list[ParsedCaption]] | None = None  # For a self-critical reward.
    advantages: np.ndarray | None = None  # [captions] Multiplies each one's loss.
    # What `of` made the targets from, with which `split` makes those of a part.
    captions: Any = None
    collator: Collator | None = None

    @classmethod
    def of(cls, features: np.ndarray, captions: Any, collator: Collator, **fields: Any) -> Self:
        return cls(features, collator(captions), captions=captions, collator=collator, **fields)

    def split(self, parts: int) -> list[Self]:
        """Consecutive micro-batches of nearly equal size: `parts`, or one an image if fewer."""
        images = len(self.features)
        parts = min(parts, images)
        if parts == 1:
            return [self]
        edges = [images * part // parts for part in range(parts + 1)]
        return [self._part(start, stop) for start, stop in itertools.pairwise(edges)]

    def _part(self, start: int, stop: int) -> Self:
        assert self.collator, "Only a batch from Batch.of can be split."
        captions, advantages = self.captions[start:stop], self.advantages
        if advantages is not None:
            first = sum(map(len, self.captions[:start]))
            advantages = advantages[first : first + sum(map(len, captions))]
        return self.of(
            self.features[start:stop],
            captions,
            self.collator,
            weight=self.weight,
            references=self.references and self.references[start:stop],
            advantages=advantages,
        )


def read_batches(
    collator: Collator,
    shape: tuple[int, int],
    pixels: "PixelLoader | None",
    keep_references: bool,
    task: ReadTask,
) -> Iterator[Batch]:
    for samples in task.read(pixels):
        if samples:
            captions = samples.captions
            references = captions if keep_references else None
            yield Batch.of(samples.features, captions, collator, references=references)
        else:  # A worker with no share of a short batch must still take the step with the others.
            blank = pixels.blank() if pixels else np.zeros((1, *shape), np.float16)
            yield Batch.of(blank, [[_PLACEHOLDER]], collator, weight=0.0)


@dataclass(frozen=True)
class PixelLoader:
    """Pixels straight from the shards, for live phases, which run the encoder themselves."""

    shards: Mapping[Location, Shard]  # By their captions file.
    transform: Transform
    crop_seed: tuple[int, ...] | None = None  # Without one, crops are central.

    def read(self, block: Block, rows: Sequence[int]) -> Samples:
        shard = self.shards[block.files.captions]
        parsed = block.read_parsed()
        chosen = [parsed[row] for row in rows]
        try:
            by_key = {key: self._pixels(key, file) for key, file in _image_files(shard, chosen)}
            images = [by_key[row.key] for row in chosen]
        except (BadSample, KeyError) as error:
            raise RaycapError(
                f"{shard.location}: has changed since it was prepared ({error}). Copy it again."
            ) from error
        return Samples(chosen, np.stack(images))

    def blank(self) -> np.ndarray:
        return np.zeros_like(self.transform(Image.new("RGB", (1, 1))))[None]

    def _pixels(self, key: str, content: bytes) -> np.ndarray:
        random = None
        if self.crop_seed:
            # Seeded by the image, so that no crop depends on the number of workers.
            random = np.random.default_rng([*self.crop_seed, stable_hash(key)])
        return self.transform(content, random=random)


def read_images(shard: Shard, rows: list[CachedSample]) -> list[bytes]:
    by_key = dict(_image_files(shard, rows))
    return [by_key[row.key] for row in rows]


def _image_files(shard: Shard, rows: list[CachedSample]) -> Iterator[tuple[str, bytes]]:
    """Each row's key with its image's file, in the order in which they lie in the shard."""
    extents = {row.key: row.extent for row in rows if row.extent}
    keys = sorted(extents, key=lambda key: extents[key])
    if not all(row.extent for row in rows):  # A compressed shard can only be read from its start.
        wanted = {row.key for row in rows}
        found = (x for x in read_shard(shard) if isinstance(x, Sample) and x.key in wanted)
        yield from ((x.key, x.image) for x in itertools.islice(found, len(wanted)))
    elif shard.location.scheme == "hf://":
        # With what lies between the images, since the hub allows 3,000 requests in five minutes.
        for _, group in itertools.groupby(keys, lambda key: extents[key][0] // MAX_BATCH_BYTES):
            span = list(group)
            start, end = extents[span[0]][0], sum(extents[span[-1]])
            content = shard.location.read_range(start, end - start)
            for key in span:
                offset, size = extents[key]
                yield key, content[offset - start : offset - start + size]
    else:
        for batch in bounded_batches(keys, len(keys), lambda key: extents[key][1]):
            yield from thread_map(lambda x: (x, shard.location.read_range(*extents[x])), batch)
