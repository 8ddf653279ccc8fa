"""A run's datasets and drafts: opened, ingested where they need it, and joined as one.

Each dataset has the shards, and so the cache entries, that it has when it is trained on alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from raycap.config import DataConfig
from raycap.data.readers import open_source, read_drafts
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import ReadStats
from raycap.data.review import HOW_TO_APPROVE
from raycap.data.samples import DRAFT
from raycap.data.shards import Shard, ShardSet, shard_set
from raycap.data.shards.captioned import is_captioned, open_captioned
from raycap.data.shards.shard_set import MapFn
from raycap.data.splits import DEFAULT_FRACTION, make_rule
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs import RunFolder
from raycap.runtime import Cluster
from raycap.stages.prepare.ingest import cache_table, cached_table
from raycap.stages.prepare.ingest_dataset import DATASET_NAME, ingest_dataset
from raycap.stages.prepare.shard_store import ShardStore
from raycap.storage import Location, thread_map

if TYPE_CHECKING:
    from ray.data import Dataset

Source = ShardSet | CaptionTable


@dataclass
class Sources:
    name: str  # For messages.
    location: str  # For the run's record.
    real: list[Source]
    datasets: "list[Dataset]" = field(default_factory=list)
    drafts: Source | None = None
    drafts_summary: str = ""

    @property
    def all(self) -> list[Source]:
        """All but the Ray Datasets."""
        return [*self.real, self.drafts] if self.drafts else self.real


def open_sources(data: "str | Dataset | Sequence[str | Dataset]", config: DataConfig) -> Sources:
    listed: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    # A location that is named twice is read once.
    places = {Location.of(one): one for one in listed if isinstance(one, str)}
    datasets = [one for one in listed if not isinstance(one, str)]
    others = [DATASET_NAME] * len(datasets)
    sources = Sources(
        name=", ".join([*places.values(), *others]),
        location=", ".join([*sorted(map(str, places)), *others]),
        real=[_open(name, config) for name in places.values()],
        datasets=datasets,
    )
    if not datasets:
        _check_references(sources, config)
    tables = [source for source in sources.real if isinstance(source, CaptionTable)]
    if len(tables) == len(sources.real) and not datasets:
        _check_split_sizes(tables, config)
    recorded = [
        x for x, place in zip(sources.real, places, strict=True) if place.name == "run.json"
    ]
    shards = (shard for x in recorded if isinstance(x, ShardSet) for shard in x.shards)
    if config.drafts and not any(shard.split == DRAFT for shard in shards):
        sources.drafts, sources.drafts_summary = _open_drafts(tables, config)
    return sources


def _open(data: str, config: DataConfig) -> Source:
    """A run's `run.json` stands for the shards that the run recorded, with its drafts."""
    place = Location.of(data)
    run = RunFolder(place.parent)
    if place == run.record and run.config.is_file():
        if not (shards := run.intact_shards()):
            raise RaycapError(f"{run.place}: the shards that it recorded are gone or have changed.")
        return ShardSet(shards)
    return open_source(data, config)


def _check_references(sources: Sources, config: DataConfig) -> None:
    """Stop if the data is a model's captions, but for too few to validate and test on."""
    stated = Counter[str | None]()
    for source in sources.real:
        if isinstance(source, CaptionTable):
            stated.update(record.entry.split for record in source.records.values())
        elif any(shard.samples is None for shard in source.shards):
            return  # Their images are not counted before they are read.
        else:
            for shard in source.shards:
                stated[shard.split] += shard.samples or 0
    people = stated.total() - stated[DRAFT]
    counts = [size for size in (config.val, config.test) if size and size >= 1]
    # Below that, the default share is less than an image.
    needed = int(sum(counts)) + 3 - len(counts) if counts else round(1 / DEFAULT_FRACTION)
    if stated[DRAFT] and not stated["val"] and people < needed:
        raise RaycapError(
            f"{sources.name}: {stated[DRAFT]:,} images have a model's caption and {people:,} a "
            f"person's. Validation uses only people's, and needs at least {needed:,}. "
            f"{HOW_TO_APPROVE}"
        )
    if stated[DRAFT]:
        say(f"data: {stated[DRAFT]:,} images have a model's caption, and are only trained on")


def _check_split_sizes(tables: list[CaptionTable], config: DataConfig) -> None:
    """The splits are decided after encoding, but tables show at once if too much is asked."""
    stated = Counter(record.entry.split for table in tables for record in table.records.values())
    make_rule(np.arange(stated[None] + stated["train"]), set(stated), config)


def _open_drafts(tables: list[CaptionTable], config: DataConfig) -> tuple[Source, str]:
    assert config.drafts
    if is_captioned(Location.of(config.drafts)):
        return open_captioned(config)
    return read_drafts(config, [record for table in tables for record in table.records.values()])


def gather_shards(
    sources: Sources, store: ShardStore, spool: Location, config: DataConfig, cluster: Cluster
) -> ShardSet:
    """All the shards, in an order that does not depend on the order of the datasets."""
    check = partial(cluster.map, "check")
    parts = [ensure_shards(source, store, config, check) for source in sources.real]
    parts += [ingest_dataset(one, store, spool, config, cluster) for one in sources.datasets]
    found = _joined(parts)
    if not sources.drafts:
        return found
    say(f"data: {sources.drafts_summary}")
    return found.joined(ensure_shards(sources.drafts, store, config, check))


def existing_shards(sources: Sources, cache: Location, config: DataConfig) -> ShardSet:
    """The shards of `gather_shards` for a new run, less those that it would have to write."""
    parts = [x if isinstance(x, ShardSet) else cached_table(x, cache, config) for x in sources.all]
    real = len(sources.real)
    return reduce(ShardSet.joined, parts[real:], _joined(parts[:real]))


def ensure_shards(
    source: Source, store: ShardStore, config: DataConfig, map_fn: MapFn = thread_map
) -> ShardSet:
    """Return existing shards as they are, or ingest a caption table into the cache."""
    if isinstance(source, CaptionTable):
        return cache_table(source, store, config)
    if config.skip_damaged:
        return shard_set.drop_damaged_shards(source, store.cache, map_fn)
    thread_map(shard_set.check_size, source.shards)
    return source


def _joined(parts: list[ShardSet]) -> ShardSet:
    """The datasets in the order of their content. A shard that two of them hold comes once."""
    if len(parts) == 1:
        return parts[0]
    named = [(thread_map(Shard.identity, part.shards), part) for part in parts]
    named.sort(key=lambda pair: pair[0])
    shards = {
        x: shard for names, part in named for x, shard in zip(names, part.shards, strict=True)
    }
    whole = reduce(ShardSet.joined, (part for _, part in named))
    missing = max(part.missing for part in parts)
    return replace(whole, shards=list(shards.values()), read_stats=_total(parts), missing=missing)


def _total(parts: list[ShardSet]) -> ReadStats | None:
    """What was read of all the datasets, if they count it in one unit."""
    stats = [part.read_stats for part in parts if part.read_stats]
    if len(stats) < len(parts) or len({one.unit for one in stats}) > 1:
        return None
    used, rejected = sum(one.used for one in stats), sum(one.rejected for one in stats)
    return ReadStats(stats[0].unit, sum(one.read for one in stats), used, rejected)
