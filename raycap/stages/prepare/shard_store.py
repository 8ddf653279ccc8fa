"""The cache's ingested shards. Each is stored once, under its content's key, for all datasets.

    shards/KEY.tar            A shard. KEY.json, written after it, has its checksum.
    shards/stamps/STAMP.json  The KEY that images with those sizes and times were found to have

The stamps spare reading the images again. A store for a run that resumes writes only that run's
own shards, and holds its stamps back until `commit`, so that a refused resume writes nothing.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from raycap.data.shards import DamagedShard, Shard, ShardSet, check_size
from raycap.data.shards.shard_set import (
    has_manifest,
    listed_shard,
    manifest_row,
    read_manifest,
)
from raycap.errors import RaycapError
from raycap.migrations import read_stored, write_stored
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.stages.prepare.pieces import Piece, write_pieces
from raycap.storage import Location, thread_map
from raycap.storage.lock import cache_lock


class Recalled(NamedTuple):
    shard: Shard
    rejected: list[str]  # The names of the images that were unusable.


@dataclass
class ShardStore:
    cache: Location
    resumed: RunFolder | None = None
    _stamps: dict[str, Recalled] = field(default_factory=dict)

    @property
    def folder(self) -> Location:
        return self.cache / "shards"

    @property
    def is_legacy(self) -> bool:
        return bool(self.resumed and self.resumed.is_legacy())

    def filling(self, key: str) -> contextlib.AbstractContextManager[object]:
        """Keeps a new run from doing the work of another that ingests the same data."""
        if self.resumed:
            return contextlib.nullcontext()
        return cache_lock(self.cache, f"shards-{key}", "the same shards")

    def find(self, key: str) -> Shard | None:
        try:
            shard = listed_shard(self.folder, read_stored(self.folder / f"{key}.json"))
            check_size(shard)
        except RaycapError:  # Absent or damaged, which writing it again mends.
            return None
        return shard

    def add(self, pieces: list[Piece], cluster: Cluster | None = None) -> list[Shard]:
        """The pieces' shards. Those that are not stored yet are written."""
        shards = dict(zip(pieces, thread_map(lambda x: self.find(x.key), pieces), strict=True))
        jobs = [(self._tar(piece), piece) for piece, shard in shards.items() if not shard]
        if jobs:
            self.refuse_unless_recorded([piece for _, piece in jobs])
            for shard, (_, piece) in zip(write_pieces(jobs, cluster), jobs, strict=True):
                write_stored(self.folder / f"{piece.key}.json", manifest_row(self.folder, shard))
                shards[piece] = shard
        return list(filter(None, shards.values()))

    def refuse_unless_recorded(self, pieces: list[Piece]) -> None:
        if self.resumed and (recorded := self.resumed.shards()):
            own = {shard.location for shard in recorded}
            if not own.issuperset(map(self._tar, pieces)):
                raise self.resumed.other_data()

    def recall(self, stamp: str) -> Recalled | None:
        try:
            noted = read_stored(self.folder / "stamps" / f"{stamp}.json")
        except RaycapError:
            return None
        shard = self.find(noted["key"])
        return Recalled(shard, noted["rejected"]) if shard else None

    def note(self, stamps: dict[str, Recalled]) -> None:
        self._stamps |= stamps
        if not self.resumed:
            self.commit()

    def commit(self) -> None:
        def write(stamp: str) -> None:
            shard, rejected = self._stamps[stamp]
            noted = {"key": shard.location.name.removesuffix(".tar"), "rejected": rejected}
            write_stored(self.folder / "stamps" / f"{stamp}.json", noted)

        thread_map(write, self._stamps)
        self._stamps.clear()

    def legacy_folder(self, key: str, write: Callable[[Location], ShardSet]) -> ShardSet:
        """A run under the first keys has a folder of shards for its whole dataset."""
        out = self.folder / key
        with cache_lock(self.cache, f"shards-{key}", "the same shards"):
            return intact_shards(out) or write(out)

    def _tar(self, piece: Piece) -> Location:
        return self.folder / f"{piece.key}.tar"


def intact_shards(folder: Location) -> ShardSet | None:
    """The shards that the folder's manifest lists, if they are all there."""
    if not has_manifest(folder):
        return None
    found = read_manifest(folder)
    try:
        thread_map(check_size, found.shards)
    except DamagedShard:
        return None
    return found
