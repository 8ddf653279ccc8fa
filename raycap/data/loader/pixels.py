"""Pixels straight from the shards, for phases that run the encoder themselves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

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
            images = list(map(self._pixels, chosen, read_images(shard, chosen)))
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
    extents = [row.extent for row in rows if row.extent]
    if len(extents) == len(rows):
        return thread_map(lambda extent: shard.location.read_range(*extent), extents)
    # A compressed shard can only be read from its start.
    wanted, found = {row.key for row in rows}, {}
    for item in read_shard(shard):
        if isinstance(item, Sample) and item.key in wanted:
            found[item.key] = item.image
            if len(found) == len(wanted):
                break
    return [found[row.key] for row in rows]
