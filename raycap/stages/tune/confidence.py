"""Calibrating the tuned model's confidence, in the driver: it decodes the validation set once."""

import math

from raycap.data.cache import DatasetIndex, first_images
from raycap.models.devices import best_device
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.stages.context import Context
from raycap.stages.prepare.stage import held_out
from raycap.training.calibration import MIN_IMAGES, calibrate

_MOST_VALIDATION_IMAGES, _MOST_TRAINING_IMAGES = 1000, 4096


def calibrate_confidence(context: Context, data: DatasetIndex, validation_images: int) -> None:
    folder, cluster = ModelFolder(context.run.model), context.cluster
    count = min(data.size("val"), validation_images, _MOST_VALIDATION_IMAGES)
    if count < MIN_IMAGES:
        say(f"tune: confidence stays uncalibrated, as that needs {MIN_IMAGES} validation images")
        return
    say(f"tune: calibrating confidence on {count:,} validation images")
    model = folder.load_model().to("cpu" if cluster.resources.gpu is False else best_device())
    train = data.blocks("train")[:: math.ceil(data.size("train") / _MOST_TRAINING_IMAGES)]
    validation = first_images(held_out(data, "val", cluster), count)
    calibrate(model, folder.decoding(), train, validation).save(folder.place)
