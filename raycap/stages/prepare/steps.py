"""Which pools of actors the shards pass through in `prepare`."""

from functools import partial

from raycap.models.base import model_class
from raycap.progress import say
from raycap.runtime import ActorStep, Cluster, pools
from raycap.stages.prepare import distill
from raycap.stages.prepare.actors import EncodeImages, ParseCaptions
from raycap.stages.prepare.plan import PreparePlan
from raycap.storage import Location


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
