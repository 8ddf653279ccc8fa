"""Which files a dataset needs in the cache, and their keys."""

from dataclasses import dataclass

from raycap.config import DataConfig, ModelConfig, TextConfig
from raycap.data import cleaning, duplicates
from raycap.data.cache import ShardFiles, index
from raycap.data.cache import files as cached
from raycap.data.cache.thumbnails import thumbnails_file
from raycap.data.images import PIXELS_VERSION
from raycap.data.shards import Shard
from raycap.runs import RunFolder
from raycap.stages.prepare import distill
from raycap.stages.prepare.actors import ShardJob
from raycap.storage import Location, fingerprint, thread_map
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
    legacy: bool = False  # For a run that began under the first keys, and keeps them.


def plan_prepare(
    shards: list[Shard],
    encoder: Location,
    cache: Location,
    data: DataConfig,
    text: TextConfig,
    model: ModelConfig,
    resumed: RunFolder | None = None,
) -> PreparePlan:
    """A run that is `resumed` keeps the keys and the chunker that it began with."""
    legacy = bool(resumed and resumed.is_legacy())
    names = thread_map(Shard.identity, shards)
    cleaned = [cleaning.VERSION] if data.clean else []
    distillation, labels = None, {}
    if text.distill:
        named = dict(zip(names, shards, strict=True))
        distillation = distill.Distillation.plan(named, text, model.level, cleaned, cache, resumed)
        labels = distillation.labels
        parser = fingerprint(distillation.folder.name)
    else:
        parser = fingerprint(parser_identity(*text.parser_arguments), *cleaned)
    version = f"v{cached.FORMAT_VERSION}"
    captions = cache / "captions" / f"{version}-{model.level}-{parser}"
    if legacy:
        features, images = cache / "features" / f"{version}-{encoder.name}", names
    else:
        features = cache / "features" / f"{version}-{encoder.name}-p{PIXELS_VERSION}"
        images = thread_map(Shard.images_identity, shards)
    files = [
        ShardFiles(captions / f"{name}.parquet", features / f"{of_images}.parquet")
        for name, of_images in zip(names, images, strict=True)
    ]
    thumbnails = [None if legacy else thumbnails_file(cache, one.features) for one in files]
    jobs = list(map(ShardJob, shards, files, map(labels.get, shards), thumbnails))
    splitting = data.model_dump(include={"val", "test", "group"})
    key = fingerprint(index.FORMAT_VERSION, names, captions.name, features.name, splitting)
    if not legacy:
        key = fingerprint(key, "copies", duplicates.VERSION)
    return PreparePlan(key, jobs, encoder, cache, distillation, data, text, model, legacy)
