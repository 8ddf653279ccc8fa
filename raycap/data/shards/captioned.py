"""`data.drafts` as a folder that `raycap caption-shards` wrote, joined to the shards that it names.

The images stay where they are. The folder is read twice, a few files at a time, and of all its
rows only the confidences are held.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from raycap.config import DataConfig
from raycap.data.listing import list_files
from raycap.data.samples import DRAFT, SPLITS
from raycap.data.shards.drafts import Drafts, has_caption, is_kept, not_its_shard, read_rows
from raycap.data.shards.shard import Shard
from raycap.data.shards.shard_set import ShardSet, has_manifest, read_manifest
from raycap.errors import RaycapError
from raycap.migrations import read_stored
from raycap.storage import Location, fingerprint, thread_map

_RECORD = "_captions.json"
# The share of the drafts by which a round threshold may miss data.drafts_keep.
_TOLERANCE = 0.005


def is_captioned(place: Location) -> bool:
    return place.is_dir() and (place / _RECORD).is_file()


def open_captioned(config: DataConfig) -> tuple[ShardSet, str]:
    """The shards with their drafts, and a line that says how many drafts are left out."""
    assert config.drafts
    folder = Location.of(config.drafts)
    if "counts" not in read_stored(folder / _RECORD):
        raise RaycapError(
            f"data.drafts: {folder} is unfinished. Repeat the `raycap caption-shards` command."
        )
    files = [file for file in folder.children() if _holds_captions(file.name)]
    by_file = dict(zip(files, thread_map(_confidences, files), strict=True))
    files = [file for file in files if len(by_file[file])]
    if not files:
        raise RaycapError(f"data.drafts: {folder} holds no captions.")
    confidences = np.concatenate(list(by_file.values()))
    least = least_confidence(confidences[~np.isnan(confidences)], config.drafts_keep)
    shards = thread_map(partial(_with_drafts, _Finder(config), least, config.group), files)
    read, doubtful = len(confidences), int((confidences < least).sum())
    summary = (
        f"{read:,} drafts read = {read - doubtful:,} for training + {doubtful:,} least confident"
    )
    return ShardSet(shards), summary


def _holds_captions(name: str) -> bool:
    return name.endswith((".parquet", ".jsonl")) and not name.startswith(("_", "."))


def _confidences(file: Location) -> np.ndarray:
    return np.array([row["confidence"] for row in read_rows(file) if has_caption(row)], float)


def least_confidence(confidences: np.ndarray, keep: float) -> float:
    """The roundest threshold that keeps that share, so that one more shard seldom moves it."""
    ordered = np.sort(confidences)
    if not (doubtful := len(ordered) - math.ceil(keep * len(ordered))):
        return -math.inf
    exact = float(ordered[doubtful])
    for digits in range(1, 7):
        missed = np.searchsorted(ordered, round(exact, digits)) - doubtful
        if abs(missed) <= _TOLERANCE * len(ordered):
            return round(exact, digits)
    return exact


class _Finder:
    """Finds the shard that a file of captions was written for, by the identity in its name."""

    def __init__(self, config: DataConfig) -> None:
        self.listed = cache(_listed_shards)
        self.moved: dict[str, list[Location]] | None = None
        if config.drafts_images:
            self.moved = {}
            for file in list_files(Location.of(config.drafts_images)).files:
                self.moved.setdefault(file.name, []).append(file)

    def __call__(self, file: Location, uri: str) -> Shard:
        place = self._place(file, uri)
        listed = self.listed(place.parent.parent).get(place)
        if self.moved is not None and not listed:
            return Shard(place)  # A copy has other times, so only its keys can be compared.
        identity = file.name.rpartition(".")[0].rpartition("-")[2]
        for shard in itertools.chain(filter(None, [listed]), _readings(place)):
            if shard.identity().startswith(identity):
                return shard
        raise not_its_shard(file, place)

    def _place(self, file: Location, uri: str) -> Location:
        named = Location.of(uri)
        found = [named] if self.moved is None else self.moved.get(named.name, [])
        for steps in range(2, uri.count("/") + 1):  # Of several, the one in the same folders.
            if len(found) > 1:
                ending = uri.split("/")[-steps:]
                found = [one for one in found if one.uri.split("/")[-steps:] == ending]
        if len(found) != 1 or not found[0].is_file():
            raise RaycapError(
                f"data.drafts: {file} has the captions of {uri}, which was not found. If the "
                "shards have moved, name their folder with data.drafts_images."
            )
        return found[0]


def _listed_shards(folder: Location) -> dict[Location, Shard]:
    shards = read_manifest(folder).shards if has_manifest(folder) else []
    return {shard.location: shard for shard in shards}


def _readings(place: Location) -> Iterator[Shard]:
    """A shard's identity includes the split and the prefix that its path gave it."""
    steps = place.path.split("/")
    prefixes = ["", *("/".join([*steps[-count:], ""]) for count in range(1, len(steps)))]
    return (Shard(place, split, prefix=prefix) for prefix in prefixes for split in (None, *SPLITS))


def _with_drafts(find: _Finder, least: float, group: str | None, file: Location) -> Shard:
    rows = [row for row in read_rows(file) if has_caption(row)]
    shard = replace(find(file, rows[0]["shard"]), split=DRAFT)
    key = fingerprint([(row["key"], row["caption"], is_kept(row, least)) for row in rows], group)
    images_key = fingerprint(shard.identity(), [row["key"] for row in rows])
    return replace(shard, images_key=images_key, drafts=Drafts(file, least, group, key))
