"""Which files a dataset needs in the cache, and their keys."""

from dataclasses import dataclass

from raycap.config import DataConfig, ModelConfig, TextConfig
from raycap.data.cache import ShardFiles, index
from raycap.data.cache import files as cached
from raycap.data.shards import Shard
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
    legacy: bool = False,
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
    return PreparePlan(key, jobs, encoder, cache, distillation, data, text, model, legacy)
