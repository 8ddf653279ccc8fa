"""What a run checks before its long work, so that a mistake costs seconds and not hours."""

import math
import operator

from raycap.config import Config, DataConfig, Ignored
from raycap.data.cache import DatasetIndex
from raycap.data.readers.table import CaptionTable
from raycap.data.rejects import ReadStats
from raycap.data.samples import SPLITS, check_level, warn_problems
from raycap.data.shards import ShardSet
from raycap.errors import RaycapError
from raycap.machine import require_disk
from raycap.models.folder import ModelFolder
from raycap.models.vision.encoder import EncoderDescription, ImageEncoder
from raycap.progress import say
from raycap.recipes import trial_configs
from raycap.runs import RunFolder
from raycap.runtime import Capacity, parallelism, pools, refuse_job_folder
from raycap.stages.prepare.plan import PreparePlan
from raycap.stages.prepare.sources import Sources
from raycap.stages.tracking import check_tracking
from raycap.storage import Location
from raycap.text.parsers import parser_identity

_OTHER_STORAGE = "Or choose another --storage."


def check_setup(config: Config, run: RunFolder) -> ModelFolder | None:
    """Fail on all that can be known without the data. Returns the model to start from, if any."""
    refuse_job_folder(run.place)
    check_tracking(config.tracking)
    parser_identity(*config.text.parser_arguments)  # Raises if it cannot run here.
    variants = [config, *trial_configs(config)]
    if not config.train.start_from:
        return None
    start = ModelFolder.find(Location.of(config.train.start_from))
    if start.place == run.model:
        raise RaycapError(f"train.start_from: {start.place} is this run's own. Use another --name.")
    start.check().read_weights()
    for variant in variants:
        if needed := _flags_to_match(start, variant):
            raise RaycapError(
                f"train.start_from: {start.place} has another encoder or other sizes. "
                f"To match it, add {' '.join(needed)}"
            )
    return start


def _flags_to_match(start: ModelFolder, config: Config) -> list[str]:
    """The flags without which the weights of `start` would have other shapes or meanings."""
    return [
        f"--set {name}={'null' if value is None else value}"
        for name, value in start.settings_to_match(config.model).items()
        if value != operator.attrgetter(name)(config)
    ]


def ignored_by_all(sources: Sources) -> Ignored:
    """The settings that have no effect on any of the datasets."""
    first, *others = map(ignored_by_data, [*sources.real, *[None] * len(sources.datasets)])
    return {name: why for name, why in first.items() if all(name in other for other in others)}


def ignored_by_data(source: ShardSet | CaptionTable | None) -> Ignored:
    """The settings that have no effect on this data. None stands for a Ray Dataset."""
    if source is None:
        unread = "images", "format", "encoding", "follow_links", "prefix_keys", "skip_damaged"
        stated, found = set[str | None](), dict.fromkeys(unread, "the data is a Ray Dataset")
    elif isinstance(source, ShardSet):
        stated = {shard.split for shard in source.shards}
        names = "images", "encoding", "shard_size", "follow_links"
        found = dict.fromkeys(names, "shards are read as they are")
    else:
        stated = {record.entry.split for record in source.records.values()}
        found = dict.fromkeys(("prefix_keys", "skip_damaged"), "the data is not in shards")
    found |= {x: f"the data states its {x} split" for x in ("val", "test") if x in stated}
    return {f"data.{name}": reason for name, reason in found.items()}


def check_capacity(config: Config, capacity: Capacity) -> None:
    """Raises if the cluster can never have the workers that are asked for."""
    pools.parsers(capacity, config.resources, config.text, 1)
    pools.encoders(capacity, config.resources, 1)
    parallelism.trainers(capacity, config.resources, config.train.images_per_step(1))


def check_disk_for_model(encoder: ImageEncoder, run: RunFolder) -> None:
    """The cache and `model/` each get a copy."""
    copies = (run.cache / "encoders" / encoder.identity(), run.model)
    size = encoder.disk_size() * sum(not place.exists() for place in copies)
    require_disk(run.place.parent, size, "the pretrained model", _OTHER_STORAGE)


def check_disk_for_features(work: PreparePlan) -> None:
    if not work.cache.is_local:
        return
    images = sum(job.shard.samples or 0 for job in work.jobs if not job.files.features.exists())
    size = 2 * math.prod(EncoderDescription.read(work.encoder).shape) * images
    require_disk(work.cache, size, f"caching {images:,} images", _OTHER_STORAGE)


def report_data(
    data: str, found: ShardSet, index: DatasetIndex, config: DataConfig, level: str
) -> None:
    """Raises if too much was rejected."""
    usable = index.size(None)
    of_shards = ReadStats.of_shards(usable, index.problems, found.missing)
    of_shards.check_limit(data, index.problems + found.problems, config.max_rejected)
    # A table's rows say more than its shards do, unless those had problems of their own.
    shown = found.read_stats if found.read_stats and not of_shards.rejected else of_shards
    say(f"data: {shown}")
    say("data: " + ", ".join(f"{index.size(split):,} {split}" for split in SPLITS) + " images")
    if index.copies.images:
        say(f"data: {index.copies}")
    warn_problems(found.problems + index.problems, found.warnings)
    check_level(index.other_level, usable, level, config)


def check_splits(data: str, index: DatasetIndex) -> None:
    for split in SPLITS:
        if not index.size(split):
            copies = f" {index.copies}" if index.copies.images else ""
            raise RaycapError(
                f"{data}: no image is in the {split} split. A run needs train, val and test "
                f"images: add data, or check the splits that the source states.{copies}"
            )


def check_trainable(data: str, index: DatasetIndex, config: Config) -> None:
    check_splits(data, index)
    warn_problems([], config.model.check_data(config.text, index.word_counts))
    for variant in trial_configs(config):
        variant.model.check_data(variant.text, index.word_counts)
