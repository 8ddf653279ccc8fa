"""Photos from the shards, for live phases, which run the encoder themselves.

A block's photos lie together in their shard, so they are fetched in one piece, which the node's
cache keeps for the tasks that each want some of them. A compressed shard can only be read from its
start, so one pass unpacks all of it into the cache.
"""

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from raycap.data.batching import MAX_BATCH_BYTES, sample_batches
from raycap.data.cache import NO_CACHE, Block, CachedSample, NodeCache, Samples
from raycap.data.cache.files import BLOCK_ROWS
from raycap.data.samples import BadSample, Sample
from raycap.data.shards import Shard, read_shard
from raycap.errors import RaycapError
from raycap.storage import Location, stable_hash

# From an image file or a PIL image to an encoder's input. With `random=`, it may augment.
Transform = Callable[..., np.ndarray]
# By an image's key, its offset and size in the shard. A compressed shard has none.
Extents = Mapping[str, Sequence[int] | None]

# Reading this much between two photos takes about as long as another request.
_MAX_GAP_BYTES = 2 << 20


@dataclass(frozen=True)
class PixelLoader:
    shards: Mapping[Location, Shard]  # By their captions file.
    transform: Transform
    crop_seed: tuple[int, ...] | None = None  # Without one, crops are central.
    cache: NodeCache = NO_CACHE

    def read(self, block: Block, rows: Sequence[int]) -> Samples:
        parsed = block.read_parsed()
        chosen = [parsed[row] for row in rows]
        extents = {row.key: row.extent for row in parsed}
        by_key = dict(self.decode(block, extents, {row.key for row in chosen}))
        return Samples(chosen, np.stack([by_key[row.key] for row in chosen]))

    def decode(
        self, block: Block, extents: Extents, keys: Collection[str]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each of `keys` with its pixels, in any order. `extents` are those of the whole block."""
        shard = self.shards[block.files.captions]
        try:
            for key, content in _image_files(shard, extents, keys, self.cache):
                yield key, self._pixels(key, content)
        except (BadSample, KeyError) as error:
            raise RaycapError(
                f"{shard.location}: has changed since it was prepared ({error}). Copy it again."
            ) from error

    def blank(self) -> np.ndarray:
        return np.zeros_like(self.transform(Image.new("RGB", (1, 1))))

    def _pixels(self, key: str, content: bytes) -> np.ndarray:
        random = None
        if self.crop_seed:
            # Seeded by the image, so that no crop depends on the number of workers.
            random = np.random.default_rng([*self.crop_seed, stable_hash(key)])
        return self.transform(content, random=random)


def read_images(shard: Shard, rows: list[CachedSample]) -> list[bytes]:
    extents = {row.key: row.extent for row in rows}
    by_key = dict(_image_files(shard, extents, extents, NO_CACHE))
    return [by_key[row.key] for row in rows]


def _image_files(
    shard: Shard, extents: Extents, keys: Collection[str], cache: NodeCache
) -> Iterator[tuple[str, bytes]]:
    known = {key: extent for key, extent in extents.items() if extent}
    if len(known) < len(extents):
        yield from _from_compressed(shard, keys, cache)
        return
    # The hub allows only 3,000 requests in five minutes.
    max_gap = MAX_BATCH_BYTES if shard.location.scheme == "hf://" else _MAX_GAP_BYTES
    for run in _runs(known, max_gap):
        if wanted := [key for key in run if key in keys]:
            start, end = known[run[0]][0], sum(known[run[-1]])
            content = cache.span(shard.location, start, end - start)
            for key in wanted:
                offset, size = known[key]
                yield key, bytes(content[offset - start : offset - start + size])


def _runs(extents: Mapping[str, Sequence[int]], max_gap: int) -> list[list[str]]:
    """The keys in the shard's order, in groups that are each worth one request."""
    runs: list[list[str]] = []
    start = end = 0
    for key, (offset, size) in sorted(extents.items(), key=lambda item: item[1][0]):
        if not runs or offset - end > max_gap or offset - start > MAX_BATCH_BYTES:
            runs.append([])
            start = offset
        runs[-1].append(key)
        end = offset + size
    return runs


def _from_compressed(
    shard: Shard, keys: Collection[str], cache: NodeCache
) -> Iterator[tuple[str, bytes]]:
    with cache.locked(shard.location.uri):
        files = _find_unpacked(shard, keys, cache)
        if files is None and cache.name:
            _unpack(shard, cache)
            files = _find_unpacked(shard, keys, cache)
    if files is not None:
        yield from ((key, bytes(content)) for key, content in files.items())
        return
    missing = set(keys)
    for sample in itertools.islice((x for x in _samples(shard) if x.key in keys), len(keys)):
        missing.remove(sample.key)
        yield sample.key, sample.image
    if missing:
        raise KeyError(min(missing))


def _unpack(shard: Shard, cache: NodeCache) -> None:
    """Store the image files in pieces, and then where each lies. Stops if there is no room."""
    index = {}
    for number, samples in enumerate(sample_batches(_samples(shard), BLOCK_ROWS)):
        key, offset = f"{shard.location} piece {number}", 0
        if cache.find(key) is None and not cache.put(key, b"".join(x.image for x in samples)):
            return
        for sample in samples:
            index[sample.key] = number, offset, offset + len(sample.image)
            offset += len(sample.image)
    cache.get(f"{shard.location} index", json.dumps(index).encode)


def _find_unpacked(
    shard: Shard, keys: Collection[str], cache: NodeCache
) -> dict[str, memoryview] | None:
    if (stored := cache.find(f"{shard.location} index")) is None:
        return None
    index, pieces, files = json.loads(bytes(stored)), {}, {}
    for key in keys:
        number, start, stop = index[key]
        if number not in pieces:
            if (piece := cache.find(f"{shard.location} piece {number}")) is None:
                return None
            pieces[number] = piece
        files[key] = pieces[number][start:stop]
    return files


def _samples(shard: Shard) -> Iterator[Sample]:
    return (x for x in read_shard(shard) if isinstance(x, Sample))
