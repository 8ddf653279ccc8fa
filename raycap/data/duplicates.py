"""Which images are copies of one picture, also after resizing or recompression.

Hashes propose pairs and thumbnails decide, since a hash alone confuses drawings that are mostly
paper. Hashes are sorted along several Z-order curves and only neighbours are compared, so the time
is n log n however alike the images are. Cropped, mirrored and recoloured copies are not found.
"""

import hashlib
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from raycap.data import images

T = TypeVar("T")

VERSION = 1  # In the keys of thumbnails and indexes. Raise it when other images would be copies.
_SIDE = 32
_LUMA_BYTES = _SIDE * _SIDE
THUMBNAIL_BYTES = _LUMA_BYTES * 3 // 2  # Luma, and then both chromas at half the size.
# A digest of the thumbnail, and its lowest frequencies in quarters of a grey level, modulo 256.
HASH = np.dtype([("digest", "<u8"), ("spectrum", "u1", 16)])

_COSINES = np.cos(np.outer(np.arange(4), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
_COSINES /= np.sqrt(_SIDE) * np.linalg.norm(_COSINES, axis=1, keepdims=True)
_BASIS: np.ndarray = 4 * np.kron(_COSINES, _COSINES).T
_BASIS[:, 0] /= 4  # Recompression changes the mean most.
_MOST_DISTANCE = 10  # Between the spectra of copies.
_CURVES = 16
# For each byte, the number in which its bits lie eight places apart.
_SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view("<u8")
# Small datasets can afford to look further along each curve, and to compare more pairs.
_MOST_NEIGHBOURS, _SPARE_PAIRS, _PAIRS_PER_IMAGE = 16, 500_000, 2
_AT_ONCE = 2048

# In grey levels: the span below which an image shows nothing, and the noise of a poor JPEG.
_BLANK_SPAN, _NOISE = 8, 4
# Differences between copies, against their own contrast: overall, and at the worst place.
_MOST_DIFFERENCE, _MOST_LOCAL_DIFFERENCE = 0.2, 0.15

# From ascending numbers of images to their thumbnails, in pieces of any length.
ThumbnailReader = Callable[[np.ndarray], Iterable[bytes]]


def thumbnail(content: bytes) -> bytes:
    """What an image file is compared by. It raises BadSample if the file does not decode."""
    small = images.thumbnail(content, _SIDE)
    if all(high - low < _BLANK_SPAN for low, high in small.getextrema()):  # type: ignore[misc]
        # Blank images all look alike, so noise stands in, which only the very same file shares.
        return hashlib.shake_128(content).digest(THUMBNAIL_BYTES)
    small = small.convert("YCbCr")
    half = small.reduce(2)
    return small.tobytes("raw", "Y") + half.tobytes("raw", "Cb") + half.tobytes("raw", "Cr")


def hashes_of(thumbnails: list[bytes]) -> np.ndarray:
    hashes = np.empty(len(thumbnails), HASH)
    digests = b"".join(hashlib.sha256(one).digest()[:8] for one in thumbnails)
    hashes["digest"] = np.frombuffer(digests, "<u8")
    luma = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_BYTES)
    hashes["spectrum"] = np.rint(luma[:, :_LUMA_BYTES] @ _BASIS).astype(np.int64) % 256
    return hashes


def find_pictures(hashes: np.ndarray, read: ThumbnailReader) -> np.ndarray:
    """For each image a number, which it shares with its copies and with their copies.

    The groups do not depend on the order of the images. Only thumbnails of likely copies are
    read, and they go to a temporary file.
    """
    _, firsts, distinct = np.unique(hashes["digest"], return_index=True, return_inverse=True)
    pairs = firsts[_close_pairs(hashes["spectrum"][firsts])]
    wanted = np.unique(pairs)
    alike = np.zeros(len(pairs), bool)
    if len(pairs):
        with tempfile.TemporaryFile() as spool:
            spool.writelines(read(wanted))
            spool.flush()
            thumbnails = np.memmap(spool, np.uint8, "r", shape=(len(wanted), THUMBNAIL_BYTES))
            for start in range(0, len(pairs), _AT_ONCE):
                ours, theirs = np.searchsorted(wanted, pairs[start : start + _AT_ONCE]).T
                alike[start : start + _AT_ONCE] = _are_alike(thumbnails[ours], thumbnails[theirs])
    return connected(len(firsts), distinct[pairs[alike]])[distinct]


class DuplicateFinder(Generic[T]):
    """Finds the copies among images that one process reads. Thumbnails go to a temporary file."""

    def __init__(self) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._items: list[T] = []

    def add(self, item: T, thumbnail: bytes) -> None:
        self._items.append(item)
        self._spool.write(thumbnail)

    def groups(self) -> list[list[T]]:
        """The items of each picture that was added more than once."""
        hashes = np.empty(len(self._items), HASH)
        for start in range(0, len(hashes), _AT_ONCE):
            numbers = np.arange(start, min(start + _AT_ONCE, len(hashes)))
            hashes[numbers] = hashes_of(list(self._read(numbers)))
        pictures = find_pictures(hashes, self._read)
        groups = defaultdict(list)
        for number in np.flatnonzero(np.bincount(pictures)[pictures] > 1):
            groups[pictures[number]].append(self._items[number])
        return list(groups.values())

    def _read(self, numbers: np.ndarray) -> Iterator[bytes]:
        for number in numbers:
            self._spool.seek(number * THUMBNAIL_BYTES)
            yield self._spool.read(THUMBNAIL_BYTES)


def connected(nodes: int, edges: np.ndarray) -> np.ndarray:
    """For each node, the lowest node that `edges` [edges, 2] connect it with."""
    roots = np.arange(nodes)
    while len(edges := roots[edges[roots[edges[:, 0]] != roots[edges[:, 1]]]]):
        np.minimum.at(roots, edges.max(axis=1), edges.min(axis=1))
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]
    return roots


def _close_pairs(spectra: np.ndarray) -> np.ndarray:
    """Pairs of close spectra, as [pairs, 2]. If there are very many, only the closest."""
    count = len(spectra)
    neighbours = min(_SPARE_PAIRS // max(count, 1) + 1, _MOST_NEIGHBOURS)
    # A pair is one number, which sorts by distance first.
    found = np.empty(0, np.int64)
    for order in _curves(spectra):
        along, parts = spectra.take(order, axis=0), [found]
        for step in range(1, neighbours + 1):
            difference = (along[step:] - along[:-step]).view(np.int8)
            squares = np.einsum("ij,ij->i", difference, difference, dtype=np.int32)
            close = np.flatnonzero(squares <= _MOST_DISTANCE**2)
            low, high = np.sort([order[close], order[close + step]], axis=0)
            parts.append((squares[close].astype(np.int64) * count + low) * count + high)
        found = np.unique(np.concatenate(parts))[: _SPARE_PAIRS + _PAIRS_PER_IMAGE * count]
    return np.stack([found // count % count, found % count], axis=1)


def _curves(spectra: np.ndarray) -> Iterator[np.ndarray]:
    """Orders in which close spectra tend to be neighbours: by eight frequencies' mingled bits."""
    frequencies = np.ascontiguousarray(spectra.T)
    for curve in range(_CURVES):
        # Not NumPy's generator, whose numbers may change with its version, and splits with them.
        random = np.frombuffer(hashlib.sha256(bytes([curve])).digest(), np.uint8)
        keys = np.zeros(len(spectra), np.uint64)
        for chosen, shift in zip(random[:16].argsort(kind="stable"), random[16:24], strict=False):
            keys <<= 1
            keys |= _SPREAD[frequencies[chosen] + shift]
        yield np.argsort(keys, kind="stable")


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    pair = np.stack([first, second]).astype(np.float32)
    luma, chroma = pair[..., :_LUMA_BYTES], pair[..., _LUMA_BYTES:].reshape(2, len(first), 2, -1)
    contrast = np.sqrt(luma.var(axis=-1) + chroma.var(axis=-1).sum(axis=-1)).mean(axis=0)
    span = np.maximum(np.ptp(luma, axis=-1), np.ptp(chroma, axis=-1).max(axis=-1)).max(axis=0)
    difference = np.abs(pair[0] - pair[1])
    overall = np.sqrt(np.square(difference).mean(axis=-1))
    return (overall <= _MOST_DIFFERENCE * (contrast + _NOISE)) & (
        difference.max(axis=-1) <= _MOST_LOCAL_DIFFERENCE * (span + 4 * _NOISE)
    )
