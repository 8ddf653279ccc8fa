"""Which pools of actors the shards pass through in `prepare`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from raycap.machine import process_memory
from raycap.models.base import model_class
from raycap.models.vision.siglip import siglip_files
from raycap.progress import say
from raycap.runtime import ActorStep, Cluster, Pool, pools
from raycap.stages.prepare import distill
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions
from raycap.stages.prepare.plan import PreparePlan
from raycap.storage import Location
from raycap.storage.lock import fill_once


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
        at_once = pools.shards_at_once(pool, unencoded)
        steps.append(ActorStep(partial(EncodeImages, load_encoder, pool), pool, at_once))
        say(f"prepare: encoding {unencoded:,} shards on {pool}")
    return steps


def siglip_workers(
    model: Path, identity: str, cache: Location, cluster: Cluster, jobs: int
) -> tuple[Location, Pool]:
    """Where every node can read the driver's SigLIP, without the hub, and a pool that runs it."""
    files = siglip_files(model)
    memory = process_memory(sum(file.stat().st_size for file in files))
    pool = pools.encoders(replace(cluster.start(), worker_memory=memory), cluster.resources, jobs)
    if cluster.one_node:
        return Location.of(model), pool
    folder = cache / "scorers" / identity
    marker = folder / "config.json"

    def copy() -> None:
        for file in sorted(files, key=lambda x: x.name == marker.name):
            Location.of(file).copy_to(folder / file.name)

    fill_once(cache, marker, "the same SigLIP model", copy)
    return folder, pool
