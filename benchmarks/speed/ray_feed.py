"""Whole epochs of two workers fed by Ray Data, against the same loop on batches in memory."""

from statistics import median

from benchmarks.speed.on_ray import own_ray
from benchmarks.speed.timing import Options, Result
from benchmarks.speed.workers import Worker, generated_training, together


def measure(options: Options) -> Result:
    images, repeats = (256, 1) if options.quick else (1024, 3)
    with own_ray() as (_, folder):
        training = generated_training(folder, images)
        workers = [Worker.remote(training) for _ in range(2)]  # type: ignore[attr-defined]
        # The first epoch starts Ray Data's processes.
        speeds = together(workers, ["ray"] + ["memory", "ray"] * repeats)[1:]
    ours, theirs = (median(x["images_per_second"] for x in speeds[side::2]) for side in (1, 0))
    waiting = median(pace["waiting"] for pace in speeds[1::2])
    return Result("images", ours, theirs, notes=f"{waiting:.1%} of the time waiting for data")
