"""Images that are in two splits, also after resizing or recompression.

A perceptual hash proposes pairs and thumbnails decide, since a hash alone confuses drawings that
are mostly paper. Hashes are sorted under many permutations of their bits and only neighbours are
compared (Charikar's search), so the time is n log n however alike the images are.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from PIL import Image

from raycap.data.images import open_upright

_SIDE = 32
# JPEG's quickest decoding rounds an image's size, which would shift its thumbnail.
_DECODED_SIDE = 224
_SHAPE = (_SIDE, _SIDE, 3)
_FREQUENCIES = np.cos(np.outer(np.arange(1, 9), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
_PERMUTATIONS = 32
_NEIGHBOURS = np.arange(-2, 2)
_MOST_BITS = 12  # Of 64.
_PAIRS_AT_ONCE = 1024
# Differences between thumbnails, against their own contrast: overall, and at the worst place.
_MOST_DIFFERENCE, _MOST_LOCAL_DIFFERENCE = 0.3, 0.2
_NOISE = 2.0  # Grey levels, so that blank images have some contrast to compare against.


class DuplicateFinder:
    """Holds 8 bytes an image. The thumbnails, 3 kB each, go to `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._hashes = spool, bytearray()

    def add(self, image: bytes | Image.Image) -> None:
        """Images are numbered in the order in which they come."""
        with open_upright(image, _DECODED_SIDE) as upright:
            small = np.asarray(upright.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
        self._spool.write(small.tobytes())
        spectrum = (_FREQUENCIES @ small.mean(axis=2) @ _FREQUENCIES.T).round(3)
        self._hashes += np.packbits(spectrum > np.median(spectrum)).tobytes()

    def twins(self, splits: Sequence[str | None]) -> dict[int, int]:
        """For each image that has any, one copy of it in another split."""
        groups = [np.flatnonzero([x == split for x in splits]) for split in dict.fromkeys(splits)]
        if len(groups) < 2:
            return {}
        self._spool.flush()
        thumbnails = np.memmap(self._spool, np.uint8, "r", shape=(len(splits), *_SHAPE))
        hashes = np.frombuffer(self._hashes, np.uint64)
        twin = np.full(len(splits), -1)
        for ours, theirs in _neighbours(hashes, groups):
            close = np.bitwise_count(hashes[ours] ^ hashes[theirs]) <= _MOST_BITS
            untried = np.flatnonzero(close & (twin[ours] < 0))
            for start in range(0, len(untried), _PAIRS_AT_ONCE):
                some = untried[start : start + _PAIRS_AT_ONCE]
                same = some[_are_alike(thumbnails[ours[some]], thumbnails[theirs[some]])]
                twin[ours[same]] = theirs[same]
        return {int(image): int(twin[image]) for image in np.flatnonzero(twin >= 0)}


def _neighbours(
    hashes: np.ndarray, groups: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The images of one group, each beside an image of another whose hash begins alike."""
    random = np.random.default_rng(0)
    for _ in range(_PERMUTATIONS):
        keys = np.zeros_like(hashes)
        for bit in random.permutation(64).astype(np.uint64):
            keys = keys << 1 | hashes >> bit & 1
        ordered = [group[np.argsort(keys[group], kind="stable")] for group in groups]
        for ours, theirs in itertools.permutations(ordered, 2):
            places = np.searchsorted(keys[theirs], keys[ours])
            for offset in _NEIGHBOURS:
                yield ours, theirs[np.clip(places + offset, 0, len(theirs) - 1)]


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    pair = np.stack([first, second]).astype(np.float32)
    pixels = (-3, -2, -1)
    difference = np.abs(pair[0] - pair[1])
    contrast = np.sqrt(pair.var(axis=(-3, -2)).mean(axis=(0, -1))) + _NOISE
    span = np.ptp(pair, axis=pixels).max(axis=0) + _NOISE
    overall = np.sqrt(np.square(difference).mean(axis=pixels))
    local = difference.mean(axis=-1).max(axis=(-2, -1))
    return (overall <= _MOST_DIFFERENCE * contrast) & (local <= _MOST_LOCAL_DIFFERENCE * span)
