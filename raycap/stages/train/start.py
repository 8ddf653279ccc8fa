"""The model that a run starts from, pretrained or `train.start_from`, which training has to beat.

It is validated once for a run, however many phases, trials and resumes follow: on the images and
by the metric of every epoch, and with the decoding settings that it has when used as it is.
"""

import math
from functools import partial

from raycap.data.cache import Block, first_images
from raycap.metrics.scorer import ValidationScorer
from raycap.migrations import write_stored
from raycap.models.devices import setup_device
from raycap.progress import Progress, say
from raycap.runtime import ActorStep, Pool, pools
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out
from raycap.training import TrainingPlan
from raycap.training.validation import Decoded, decode_samples


class _Decoder:
    """An actor that captions blocks of validation images with the starting model."""

    def __init__(self, plan: TrainingPlan, pool: Pool) -> None:
        model, self.settings = plan.starting_model()
        self.model = model.to(setup_device(pool.gpus > 0, pool.threads))

    def __call__(self, block: Block) -> list[Decoded]:
        return decode_samples(self.model, block.read(), self.settings)


def validate_start(context: Context, plan: TrainingPlan) -> None:
    """Write `start.json`, if the run has such a model and has not taken a step yet."""
    run, cluster, args = context.run, context.cluster, plan.args
    has_start = plan.start or args.model.capabilities.pretrained
    if not has_start or run.start.exists() or run.checkpoints.is_dir():
        return
    if args.model.partial_scores(args.phases):  # No epoch will be scored on whole captions.
        return
    capacity = cluster.start()
    cluster.require_shared(*plan.inputs())
    blocks = first_images(held_out(plan.data, "val", cluster), args.train.validation_images)
    pool = pools.decoders(capacity, cluster.resources, len(blocks))
    step = ActorStep(partial(_Decoder, plan, pool), pool)
    rows: list[Decoded] = []
    with Progress("validate-before", sum(block.count for block in blocks), "images") as progress:
        for some in cluster.actors("validate-before", blocks, step):
            rows += some
            progress.advance(len(some))
    metric, captions = args.train.select_by, [row.caption.words() for row in rows]
    scorer = ValidationScorer([row.references for row in rows])
    score = scorer.score(captions)[metric]
    # A few scores can be alike by chance, so their standard deviation would understate luck.
    rms = math.sqrt((scorer.by_image(captions)[metric] ** 2).mean())
    write_stored(run.start, {"metric": metric, "images": len(rows), "score": score, "rms": rms})
    say(f"train: before training, validation {metric} {score:.3f} on {len(rows):,} images")
