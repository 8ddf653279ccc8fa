"""Cutting a dataset's images into shards, so that a change to one image changes one shard.

Images are sorted by a hash of their names, which makes each shard a fair sample even where the
source is sorted by subject. A range of hashes is halved until it fits into a shard. So an added
image joins one shard or halves it, at the price that most shards are only half full to full.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raycap.config import DataConfig
from raycap.data.samples import DRAFT, SPLITS, Entry, Sample
from raycap.data.shards import Shard
from raycap.data.shards.shard import write_shard
from raycap.progress import Progress
from raycap.runtime import Cluster
from raycap.storage import Location, stable_hash

_HASH_BITS = 63
# Small shards keep small sets parallel; large ones keep listings of large sets short.
_SMALLEST_LIMIT, _LARGEST_LIMIT = 128, 2048


@dataclass(frozen=True)
class Piece:
    """A shard that may not have been written yet."""

    split: str | None
    count: int
    key: str  # A fingerprint of its images and all that is said of them.
    images_key: str  # Of its images alone.
    read: Callable[[], Iterable[Sample]]  # For a Dataset it is pickled, and called in a task.


def sample_key(entry: Entry) -> str:
    # File names may hold dots, at which WebDataset readers would cut the key.
    return f"{stable_hash('key:' + entry.file_name):016x}"


def cut(
    hashes: np.ndarray, splits: Sequence[str | None], config: DataConfig, legacy: bool = False
) -> list[tuple[str | None, np.ndarray]]:
    """Each shard's split, and the numbers of its images. `hashes` are their keys as integers.

    With `legacy`, shards are filled one after another, as runs under the first keys have them.
    """
    order = np.argsort(hashes, kind="stable")
    split_of = np.array(splits, object)[order]
    size = config.shard_size or _within_limits(len(hashes) // 1000)
    pieces = []
    for split in (None, *SPLITS, DRAFT):
        members = order[np.equal(split_of, np.array(split, object))]
        if legacy:
            parts = [members[start : start + size] for start in range(0, len(members), size)]
        else:
            parts = list(_halves(members, hashes, config.shard_size))
        pieces += [(split, part) for part in parts]
    return pieces


def _halves(
    members: np.ndarray, hashes: np.ndarray, size: int | None, depth: int = 0
) -> Iterator[np.ndarray]:
    # The limit follows the depth and not the dataset's size, which would cut all shards anew.
    if len(members) > (size or _within_limits(2**depth)) and depth < _HASH_BITS:
        is_upper = (hashes[members] & np.uint64(1 << (_HASH_BITS - 1 - depth))) > 0
        yield from _halves(members[~is_upper], hashes, size, depth + 1)
        yield from _halves(members[is_upper], hashes, size, depth + 1)
    elif len(members):
        yield members


def _within_limits(size: int) -> int:
    return min(max(size, _SMALLEST_LIMIT), _LARGEST_LIMIT)


def write_pieces(
    jobs: list[tuple[Location, Piece]], cluster: Cluster | None = None
) -> Iterator[Shard]:
    """Write each piece to its file, here or in the cluster's tasks."""
    shards = cluster.tasks("ingest", jobs, lambda x: [_write(x)]) if cluster else map(_write, jobs)
    with Progress("ingest", sum(piece.count for _, piece in jobs), "images") as progress:
        for shard in shards:
            progress.advance(shard.samples or 0)
            yield shard


def numbered(folder: Location, pieces: list[Piece]) -> list[tuple[Location, Piece]]:
    """The pieces with their files in a folder of shards, such as train/000000.tar."""
    jobs: list[tuple[Location, Piece]] = []
    for split in dict.fromkeys(piece.split for piece in pieces):
        of_split = [piece for piece in pieces if piece.split == split]
        jobs += [(folder / f"{split}/{n:06}.tar", piece) for n, piece in enumerate(of_split)]
    return jobs


def _write(job: tuple[Location, Piece]) -> Shard:
    file, piece = job
    return replace(write_shard(file, piece.split, piece.read()), images_key=piece.images_key)
