"""Pixels straight from the shards, for phases that run the encoder themselves."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from raycap.data.batching import MAX_BATCH_BYTES, bounded_batches
from raycap.data.cache import Block, CachedSample, Samples
from raycap.data.samples import BadSample, Sample
from raycap.data.shards import Shard, read_shard
from raycap.errors import RaycapError
from raycap.storage import Location, stable_hash, thread_map

# From an image file or a PIL image to an encoder's input. With `random=`, it may augment.
Transform = Callable[..., np.ndarray]


@dataclass(frozen=True)
class PixelLoader:
    shards: Mapping[Location, Shard]  # By their captions file.
    transform: Transform
    crop_seed: tuple[int, ...] | None = None  # Without one, crops are central.

    def read(self, block: Block, rows: Sequence[int]) -> Samples:
        shard, parsed = self.shards[block.files.captions], block.read_parsed()
        chosen = [parsed[row] for row in rows]
        try:
            by_key = {row.key: self._pixels(row, file) for row, file in _stream(shard, chosen)}
            images = [by_key[row.key] for row in chosen]
        except (BadSample, KeyError) as error:
            raise RaycapError(
                f"{shard.location}: has changed since it was prepared ({error}). Copy it again."
            ) from error
        return Samples(chosen, np.stack(images))

    def blank(self) -> np.ndarray:
        return np.zeros_like(self.transform(Image.new("RGB", (1, 1))))[None]

    def _pixels(self, row: CachedSample, content: bytes) -> np.ndarray:
        random = None
        if self.crop_seed:
            # Seeded by the image, so that no crop depends on the number of workers.
            random = np.random.default_rng([*self.crop_seed, stable_hash(row.key)])
        return self.transform(content, random=random)


def read_images(shard: Shard, rows: list[CachedSample]) -> list[bytes]:
    found = {row.key: content for row, content in _stream(shard, rows)}
    return [found[row.key] for row in rows]


def _stream(shard: Shard, rows: list[CachedSample]) -> Iterator[tuple[CachedSample, bytes]]:
    """Each row with its image's file, in the order that is quickest to read."""
    placed = [(row, row.extent) for row in rows if row.extent]
    if len(placed) == len(rows) and shard.location.is_on_hub:
        yield from _read_spans(shard.location, placed)
        return
    if len(placed) == len(rows):
        for batch in bounded_batches(placed, len(placed), lambda pair: pair[1][1]):
            yield from thread_map(
                lambda pair: (pair[0], shard.location.read_range(*pair[1])), batch
            )
        return
    # A compressed shard can only be read from its start.
    wanted = {row.key: row for row in rows}
    for item in read_shard(shard):
        if isinstance(item, Sample) and item.key in wanted:
            yield wanted.pop(item.key), item.image
            if not wanted:
                return


def _read_spans(
    file: Location, placed: list[tuple[CachedSample, tuple[int, int]]]
) -> Iterator[tuple[CachedSample, bytes]]:
    """With what lies between the images, since the hub allows 3,000 requests in five minutes."""
    in_order = sorted(placed, key=lambda pair: pair[1])
    for _, group in itertools.groupby(in_order, lambda pair: pair[1][0] // MAX_BATCH_BYTES):
        span = list(group)
        start, end = span[0][1][0], sum(span[-1][1])
        content = file.read_range(start, end - start)
        for row, (offset, size) in span:
            yield row, content[offset - start : offset - start + size]
