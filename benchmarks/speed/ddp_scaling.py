"""Two workers of one thread against one, on the same global batch, each reading for itself."""

from statistics import median

import ray

from benchmarks.speed.on_ray import own_ray
from benchmarks.speed.timing import Options, Result
from benchmarks.speed.workers import Worker, generated_training, together


def measure(options: Options) -> Result:
    repeats = []
    with own_ray() as (_, folder):
        training = generated_training(folder, 128 if options.quick else 256)
        workers = [Worker.remote(training) for _ in range(2)]  # type: ignore[attr-defined]
        for _ in range(1 if options.quick else 3):
            one, two = ray.get(workers[0].train.remote()), together(workers)
            # The machine's limit: two workers that have nothing to do with each other.
            apart = ray.get([worker.train.remote() for worker in workers])
            rates = [speed["images_per_second"] for speed in (one, two, *apart)]
            repeats.append((rates[0], rates[1], sum(rates[2:])))
    single, both, limit = map(median, zip(*repeats, strict=True))
    return Result("images", both, single, limit, f"two separate runs give {limit / single:.2f}×")
