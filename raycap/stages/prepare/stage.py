"""Prepare: shards stream through parser actors and encoder actors into the cache."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from raycap.config import DataConfig, ModelConfig, TextConfig
from raycap.data.cache import Block, ShardFiles, index
from raycap.data.cache import files as cached
from raycap.data.cache.index import Compaction, DatasetIndex, plan_compaction
from raycap.data.samples import Problem
from raycap.data.shards import Shard
from raycap.data.splits import SplitRule, make_rule
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.vision.encoder import DESCRIPTION, EncoderDescription, ImageEncoder
from raycap.progress import Progress, say
from raycap.runtime import ActorStep, Cluster, pools
from raycap.stages.prepare import distill
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions, ScoreJob, ShardJob
from raycap.storage import Location, fingerprint, thread_map
from raycap.storage.lock import cache_lock, fill_once
from raycap.text.parsers import parser_identity


@dataclass(frozen=True)
class PreparePlan:
    """The files that a dataset needs in the cache, whether or not they are there yet."""

    key: str
    jobs: list[ShardJob]
    encoder: Location
    cache: Location
    distillation: distill.Distillation | None
    data: DataConfig
    text: TextConfig
    model: ModelConfig


def publish_encoder(encoder: ImageEncoder, cache: Location) -> Location:
    """Put the weights where every node reads them, so that only the driver needs the hub."""
    folder = cache / "encoders" / encoder.identity()
    fill_once(cache, folder / DESCRIPTION, "the same encoder", partial(encoder.save, folder))
    return folder


def adopt_encoder(saved: Location, cache: Location) -> Location:
    """Copy a trained model's encoder to the cache, under the key of its run's features."""
    folder = cache / "encoders" / EncoderDescription.read(saved).identity
    copy = partial(saved.copy_folder, folder, last=DESCRIPTION)
    fill_once(cache, folder / DESCRIPTION, "the same encoder", copy)
    return folder


def plan(
    shards: list[Shard],
    encoder: Location,
    cache: Location,
    data: DataConfig,
    text: TextConfig,
    model: ModelConfig,
) -> PreparePlan:
    distillation, labels = None, {}
    if text.distill:
        distillation = distill.Distillation.plan(shards, text, model.level, cache)
        labels = {task.shard: task.file for task in distillation.tasks}
        parser = fingerprint(distillation.folder.name)
    else:
        parser = fingerprint(parser_identity(*text.parser_arguments))
    names = thread_map(Shard.identity, shards)
    version = f"v{cached.FORMAT_VERSION}"
    captions = cache / "captions" / f"{version}-{model.level}-{parser}"
    features = cache / "features" / f"{version}-{encoder.name}"
    files = [ShardFiles(captions / f"{n}.parquet", features / f"{n}.parquet") for n in names]
    jobs = list(map(ShardJob, shards, files, map(labels.get, shards)))
    splitting = data.model_dump(include={"val", "test", "group"})
    key = fingerprint(index.FORMAT_VERSION, names, captions.name, features.name, splitting)
    return PreparePlan(key, jobs, encoder, cache, distillation, data, text, model)


def prepare(work: PreparePlan, cluster: Cluster) -> DatasetIndex:
    captions = [job.files.captions for job in work.jobs]
    features = [job.files.features for job in work.jobs]
    if not _is_indexed(work) or any(are_missing(captions)) or any(are_missing(features)):
        # By the shards alone: runs with another parser share features, and vice versa.
        shards = fingerprint(sorted(file.name for file in features))
        with cache_lock(
            work.cache, f"prepare-{shards}", "captions and features of the same shards"
        ):
            _fill_cache(work, cluster)
    return DatasetIndex.load(work.cache, work.key)


def _fill_cache(work: PreparePlan, cluster: Cluster) -> None:
    unparsed = are_missing([job.files.captions for job in work.jobs])
    unencoded = are_missing([job.files.features for job in work.jobs])
    pending = [job for job, *gaps in zip(work.jobs, unparsed, unencoded, strict=True) if any(gaps)]
    if work.distillation and any(unparsed):
        distil = partial(work.distillation.run, work.text, work.model.level, cluster)
        fill_once(work.cache, work.distillation.agreement, "the same chunker", distil)
        say(work.distillation.report())
    if pending:
        steps = actor_steps(work, cluster, sum(unparsed), sum(unencoded))
        run_jobs("prepare", pending, steps, cluster)
    if not _is_indexed(work):
        build_index(work, _split_rule(work.jobs, work.data, cluster), cluster).save(work.cache)


def run_jobs(
    name: str, jobs: Sequence[ShardJob | ScoreJob], steps: list[ActorStep], cluster: Cluster
) -> None:
    cluster.require_shared(jobs[0].shard.location)
    counted = all(job.shard.samples for job in jobs)
    total = sum(job.shard.samples or 0 for job in jobs) if counted else len(jobs)
    with Progress(name, total, "images" if counted else "shards") as progress:
        for job in cluster.actors(name, jobs, *steps):
            progress.advance(job.shard.samples if counted else 1)


def _is_indexed(work: PreparePlan) -> bool:
    if not DatasetIndex.place(work.cache, work.key).exists():
        return False
    # An index from before spellings were counted is built again if the run needs them.
    return not work.text.written or "forms" in DatasetIndex.load(work.cache, work.key).word_counts


def held_out(index: DatasetIndex, split: str, cluster: Cluster) -> list[Block]:
    """The validation or test images, in a form that is quick to read again."""
    planned = plan_compaction(index, split)
    if not planned:
        return index.blocks(split)
    files = [one.files.features for one in planned]
    if any(are_missing(files)):
        with cache_lock(files[0].parent, split, f"the same {split} images"):
            if missing := list(compress(planned, are_missing(files))):
                list(cluster.map(f"gather-{split}", Compaction.write, missing))
    return [one.block for one in planned]


def are_missing(files: Sequence[Location]) -> list[bool]:
    """Whether each file of one folder is absent. It takes one listing, not a request a file."""
    present = set(files[0].parent.children())
    return [file not in present for file in files]


def actor_steps(
    work: PreparePlan, cluster: Cluster, unparsed: int, unencoded: int
) -> list[ActorStep]:
    capacity = cluster.start()
    resources, text = cluster.resources, work.text
    steps = []
    if unparsed:
        name, load = str(text.parser), distill.parser_loader(text)
        if work.distillation:
            name, load = "chunker", partial(distill.load_chunker, work.distillation.chunker)
        elif name == "chunker" and text.parser_model:
            shared = distill.publish_chunker(Location.of(text.parser_model), work.cache)
            load = partial(distill.load_chunker, shared)
        pool = pools.parsers(capacity, resources, text, unparsed)
        steps.append(ActorStep(partial(ParseCaptions, load, work.model.level), pool))
        say(f"prepare: parsing {unparsed:,} shards with {name} on {pool}")
    if unencoded:
        pool = pools.encoders(capacity, resources, unencoded)
        load_encoder = partial(model_class(work.model).encoder_class.load, work.encoder)
        # With a second shard, a GPU goes on while one is opened or its features are written.
        at_once = 2 if pool.gpus and unencoded > pool.size else 1
        steps.append(ActorStep(partial(EncodeImages, load_encoder, pool), pool, at_once))
        say(f"prepare: encoding {unencoded:,} shards on {pool}")
    return steps


def build_index(work: PreparePlan, rule: SplitRule, cluster: Cluster) -> DatasetIndex:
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
    return DatasetIndex(
        work.key, files, counts, rule, group, work.encoder, shape, words, problems, other_level
    )


def _split_rule(jobs: list[ShardJob], data: DataConfig, cluster: Cluster) -> SplitRule:
    if {"val", "test"} <= {job.shard.split for job in jobs}:
        return SplitRule()
    files = [job.files for job in jobs]
    found = cluster.map("splits", partial(index.split_hashes, group=data.group), files)
    pool, stated = array("q"), set()
    for hashes, splits in found:
        pool.frombytes(hashes.tobytes())
        stated |= splits
    return make_rule(np.frombuffer(pool, np.int64), stated, data)
