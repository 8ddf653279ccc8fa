"""Prepare: shards stream through parser actors and encoder actors into the cache."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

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
from raycap.progress import say
from raycap.runtime import ActorStep, Cluster, pools
from raycap.stages.prepare import distill
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions, ShardJob, run_jobs
from raycap.storage import Location, fingerprint, thread_map
from raycap.storage.lock import fill_missing, fill_once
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
        labels = distillation.labels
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
    files = [*captions, *features, DatasetIndex.place(work.cache, work.key)]
    # By the shards alone: runs with another parser share features, and vice versa.
    entry = f"prepare-{fingerprint(sorted(file.name for file in features))}"
    what = "captions and features of the same shards"
    fill_missing(work.cache, entry, what, files, partial(_fill_cache, work, cluster))
    found = DatasetIndex.load(work.cache, work.key)
    if work.text.written and "forms" not in found.word_counts:
        # An index from before spellings were counted is built again if the run needs them.
        return write_index(work, found.rule, cluster)
    return found


def _fill_cache(work: PreparePlan, cluster: Cluster, missing: set[Location]) -> None:
    unparsed = sum(job.files.captions in missing for job in work.jobs)
    unencoded = sum(job.files.features in missing for job in work.jobs)
    if work.distillation and unparsed:
        distil = partial(work.distillation.run, work.jobs, work.text, work.model.level, cluster)
        fill_once(work.cache, work.distillation.agreement, "the same chunker", distil)
        say(work.distillation.report())
    if pending := [x for x in work.jobs if {x.files.captions, x.files.features} & missing]:
        run_jobs("prepare", pending, actor_steps(work, cluster, unparsed, unencoded), cluster)
    if DatasetIndex.place(work.cache, work.key) in missing:
        write_index(work, _split_rule(work.jobs, work.data, cluster), cluster)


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


def _split_rule(jobs: list[ShardJob], data: DataConfig, cluster: Cluster) -> SplitRule:
    if {"val", "test"} <= {job.shard.split for job in jobs}:
        return SplitRule()
    files = [job.files for job in jobs]
    found = cluster.map("splits", partial(index.split_hashes, group=data.group), files)
    hashes, stated = zip(*found, strict=True)
    return make_rule(np.concatenate(hashes), set().union(*stated), data)
