"""Calibrating the tuned model's confidence, which decodes the validation set once more."""

import math
from functools import partial

from raycap.data.cache import Block, DatasetIndex, first_images
from raycap.models.devices import best_device, setup_device
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.runtime import ActorStep, Pool, pools
from raycap.stages.context import Context
from raycap.stages.prepare.stage import held_out
from raycap.training.calibration import MIN_IMAGES, calibrate

_MOST_VALIDATION_IMAGES, _MOST_TRAINING_IMAGES = 1000, 4096


class Calibrator:
    def __init__(self, folder: ModelFolder, where: Pool | str) -> None:
        device = where if isinstance(where, str) else setup_device(where.gpus > 0, where.threads)
        self.folder, self.model = folder, folder.load_model().to(device)

    def __call__(self, blocks: tuple[list[Block], list[Block]]) -> None:
        calibrate(self.model, self.folder.decoding(), *blocks).save(self.folder.place)


def calibrate_confidence(context: Context, data: DatasetIndex, validation_images: int) -> None:
    folder, cluster = ModelFolder(context.run.model), context.cluster
    count = min(data.size("val"), validation_images, _MOST_VALIDATION_IMAGES)
    if count < MIN_IMAGES:
        say(f"tune: confidence stays uncalibrated, as that needs {MIN_IMAGES} validation images")
        return
    say(f"tune: calibrating confidence on {count:,} validation images")
    train = data.blocks("train")[:: math.ceil(data.size("train") / _MOST_TRAINING_IMAGES)]
    blocks = train, first_images(held_out(data, "val", cluster), count)
    # Starting an actor, let alone Ray, would take longer than most of these jobs.
    if (cluster.is_own and not cluster.started) or cluster.one_node:
        Calibrator(folder, "cpu" if cluster.resources.gpu is False else str(best_device()))(blocks)
    else:  # A head node may have neither a GPU nor the memory.
        pool = pools.decoders(cluster.start(), cluster.resources, 1)
        step = ActorStep(partial(Calibrator, folder, pool), pool)
        list(cluster.actors("calibrate", [blocks], step))
