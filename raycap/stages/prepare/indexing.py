"""The last step of `prepare`: tasks decide the splits and count each shard, for the index."""

from collections import Counter
from functools import partial

import numpy as np

from raycap.config import DataConfig
from raycap.data.cache import Block, index
from raycap.data.cache.index import Compaction, DatasetIndex, plan_compaction
from raycap.data.samples import Problem
from raycap.data.splits import SplitRule, make_rule
from raycap.errors import RaycapError
from raycap.models.vision.encoder import EncoderDescription
from raycap.runtime import Cluster
from raycap.stages.prepare.actors import ShardJob
from raycap.stages.prepare.plan import PreparePlan
from raycap.storage import Location
from raycap.storage.lock import fill_missing


def write_index(work: PreparePlan, rule: SplitRule, cluster: Cluster) -> DatasetIndex:
    files = [job.files for job in work.jobs]
    group = work.data.group
    counts, problems = [], []
    other_level = 0
    totals = {name: Counter[str]() for name in ("skeleton", "attributes", "tags", "forms")}
    stats = cluster.map("index", partial(index.shard_stats, rule=rule, group=group), files)
    for job, shard_stats in zip(work.jobs, stats, strict=True):
        counts.append(shard_stats.blocks)
        other_level += shard_stats.other_level
        for name, total in totals.items():
            total.update(getattr(shard_stats, name))
        place = job.shard.location
        problems += [Problem(f"{place}: {p.where}", p.cause) for p in shard_stats.problems]
    if not any(block for shard in counts for block in shard):
        example = f" {problems[0].where}: {problems[0].cause}." if problems else ""
        raise RaycapError(f"{work.jobs[0].shard.location.parent}: no usable sample.{example}")
    shape = EncoderDescription.read(work.encoder).shape
    words = {name: dict(total) for name, total in totals.items()}
    built = DatasetIndex(
        work.key, files, counts, rule, group, work.encoder, shape, words, problems, other_level
    )
    built.save(work.cache)
    return built


def split_rule(jobs: list[ShardJob], data: DataConfig, cluster: Cluster) -> SplitRule:
    if {"val", "test"} <= {job.shard.split for job in jobs}:
        return SplitRule()
    files = [job.files for job in jobs]
    found = cluster.map("splits", partial(index.split_hashes, group=data.group), files)
    hashes, stated = zip(*found, strict=True)
    return make_rule(np.concatenate(hashes), set().union(*stated), data)


def held_out(index: DatasetIndex, split: str, cluster: Cluster) -> list[Block]:
    """The validation or test images, in a form that is quick to read again."""
    planned = {one.files.features: one for one in plan_compaction(index, split)}
    if not planned:
        return index.blocks(split)

    def write(missing: set[Location]) -> None:
        list(cluster.map(f"gather-{split}", Compaction.write, [planned[file] for file in missing]))

    folder = next(iter(planned)).parent
    fill_missing(folder, split, f"the same {split} images", planned, write)
    return [one.block for one in planned.values()]
