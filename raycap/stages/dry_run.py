"""`--dry-run`: check data, settings and cluster, and print the plan. Nothing is written."""

import math
import tempfile
from collections.abc import Collection
from typing import Any

from raycap.config import Config, DataConfig, ResourceConfig
from raycap.config.decoding import combinations
from raycap.data.readers.table import CaptionTable
from raycap.data.samples import Sample
from raycap.data.shards import DamagedShard, Shard, check_size, read_shard
from raycap.errors import RaycapError
from raycap.models.base import model_class
from raycap.models.vision.siglip import check_siglip
from raycap.progress import warn_of_ignored
from raycap.runs import RunFolder
from raycap.runtime import Capacity, Cluster, parallelism, pools
from raycap.stages.checks import check_setup, ignored_by_all
from raycap.stages.prepare.ingest import count_shards
from raycap.stages.prepare.sources import Source, open_sources
from raycap.storage import Location, thread_map
from raycap.text.parsers import try_parser


def describe_run(
    data: str | list[str],
    config: Config,
    run: RunFolder,
    overwrite: bool,
    address: str | None = None,
    given: Collection[str] = (),
) -> dict[str, Any]:
    if not check_setup(config, run):
        model_class(config.model).encoder_class.check_config(config.encoder, config.model)
    if config.audit.drop:
        check_siglip(config.audit.model)
    try_parser(*config.text.parser_arguments)
    sources = open_sources(data, config.data)
    warn_of_ignored(ignored_by_all(sources), given)
    if not overwrite:
        run.refuse_other_settings(config)
    counts, sizes_of, guesses, found = zip(
        *(_measure(source, config.data) for source in sources.all), strict=True
    )
    shards, images, is_estimate = sum(counts), sum(sizes_of), any(guesses)
    described = filter(None, [*found[: len(sources.real)], sources.drafts_summary])
    action = "start"
    if run.record.exists():
        action = "replace" if overwrite else "resume"
    shown = f"about {images:,}" if is_estimate else images
    sizes = {"shards": shards, "images": shown, "cache": _cache(config, images)}
    return {
        "run": str(run.place),
        "action": action,
        "data": "; ".join(described),
        "problems": sum(len(source.problems) for source in sources.real),
        "warnings": [warning for source in sources.real for warning in source.warnings],
        "plan": sizes | _workers(_capacity(address, config.resources), config, shards, images),
        "config": config.model_dump(),
    }


def _measure(source: Source, config: DataConfig) -> tuple[int, int, bool, str]:
    """The counts of shards and images, whether the latter is an estimate, and a description."""
    if isinstance(source, CaptionTable):
        listed = len(source.records)
        shards = count_shards(source, config)
        images, is_estimate = len(source.records), False
        if images < listed:  # Those that lack data.group's field.
            source.warnings.append(f"An image {source.problems[-1].cause}.")
        if excess := source.read_stats().limit_error(source.problems, config.max_rejected):
            source.warnings.append(f"The run would stop: {excess}")
        found = f"{source.format}, {images:,} images, to be written as shards"
    else:
        shards = len(source.shards)
        images, is_estimate = _count_images(source.shards, config.skip_damaged)
        found = f"{shards:,} shards, read in place"
    return shards, images, is_estimate, found


def _count_images(shards: list[Shard], skip_damaged: bool) -> tuple[int, bool]:
    """Without a manifest, the count is estimated from the first shard and the sizes of all."""
    if not skip_damaged:
        thread_map(check_size, shards)
    if all(shard.samples is not None for shard in shards):
        return sum(shard.samples or 0 for shard in shards), False
    sizes = thread_map(lambda shard: shard.location.info().size or 0, shards)
    for shard, size in zip(shards, sizes, strict=True):
        try:
            first = sum(isinstance(item, Sample) for item in read_shard(shard))
            return round(first * sum(sizes) / size), len(shards) > 1
        except DamagedShard:
            if not skip_damaged:
                raise
    raise RaycapError(f"{shards[0].location.parent}: every shard is damaged.")


def _cache(config: Config, images: int) -> str:
    if config.model.capabilities.pretrained:
        return "known once the model is downloaded"
    try:
        # The shape needs no weights, so none are downloaded.
        untrained = config.encoder.model_copy(update={"pretrained": False})
        shape = model_class(config.model).encoder_class.from_config(untrained, config.model).shape()
    except RaycapError as error:
        return f"unknown. {str(error).splitlines()[0]}"
    # Features are cached before fine-tuning, and again after each round of it.
    tunes = [phase.tunes_encoder for phase in config.training.phases]
    copies = 1 + sum(now and not then for now, then in zip(tunes, [*tunes[1:], False], strict=True))
    size = 2 * math.prod(shape) * images * copies
    amount = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
    again = f", {copies} times" if copies > 1 else ""
    return f"{amount} of features, {shape[0]} x {shape[1]} an image{again}"


def _capacity(address: str | None, resources: ResourceConfig) -> Capacity:
    with (
        tempfile.TemporaryDirectory() as logs,
        Cluster(address, Location(logs) / "log", resources) as cluster,
    ):
        return cluster.capacity()


def _workers(capacity: Capacity, config: Config, shards: int, images: int) -> dict[str, str]:
    resources = config.resources
    space, _ = config.model.search_space(config.tune, config.decode)
    planned = {
        "cluster": capacity,
        "parsers": pools.parsers(capacity, resources, config.text, shards),
        "encoders": pools.encoders(capacity, resources, shards),
        "train": parallelism.trainers(capacity, resources, config.train.images_per_step(images)),
        "tune": pools.decoders(capacity, resources, len(combinations(space))),
    }
    if share := config.audit.drop:
        planned["audit"] = (
            f"drops {100 * share:g}% of the training captions, by {config.audit.model} "
            f"on {planned['encoders']}"
        )
    if trials := len(config.trial_settings()):
        planned["search"] = f"{trials} trials on {pools.decoders(capacity, resources, trials)}"
    return {stage: str(what) for stage, what in planned.items()}
