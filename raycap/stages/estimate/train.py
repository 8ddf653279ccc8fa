"""Timing training and decoding: the one loop runs short epochs on the run's own workers.

The prepared sample is repeated to any size, and has the vocabulary of the whole data. Each phase
runs epochs of a growing size, until one is long enough to time.
"""

import math
import time
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from raycap.config import Config, Phase
from raycap.config.decoding import combinations
from raycap.data.cache import Block, DatasetIndex, first_images
from raycap.models.devices import has_bf16, setup_device
from raycap.models.folder import ModelFolder
from raycap.runtime import Cluster, Pool, parallelism
from raycap.runtime.feed import node_cache
from raycap.runtime.trainer import OnStatus, run_workers
from raycap.stages.survey import spread
from raycap.stages.train.stage import step_costs
from raycap.stages.train.workers import ray_feed
from raycap.text.decompose import ParsedCaption
from raycap.training import TrainerState, TrainingPlan, distributed, loop

_SECONDS_OF_STEPS, _SECONDS_OF_VALIDATION, _SECONDS_A_SEARCH = 8.0, 3.0, 1.0
_FIRST_STEPS, _FIRST_VALIDATION_IMAGES, _MOST_GROWTH = 3, 4, 64
_TRIALS_TIMED, _EXCHANGES_TIMED = 3, 3
_NEVER_END = 20.0  # A length bonus that outweighs any word's probability.

Grids = list[list[dict[str, Any]]]  # The decoding settings that each of Tune's trials tries.


@dataclass
class RepeatedIndex(DatasetIndex):
    """Each split is the whole sample, repeated until it has its size."""

    sizes: dict[str, int] = field(default_factory=dict)
    workers: int = 1

    def size(self, split: str | None) -> int:
        return self.sizes[split] if split else sum(self.sizes.values())

    def blocks(self, split: str | None) -> list[Block]:
        blocks, size = super().blocks(None), self.size(split)
        largest = max(block.count for block in blocks)
        share = math.ceil(size / self.workers)  # Workers share out validation by blocks.
        blocks = [replace(x, count=min(x.count, share)) for x in blocks if 2 * x.count > largest]
        return first_images(blocks * math.ceil(size / sum(x.count for x in blocks)), size)


@dataclass
class TrainTimes:
    start_up: float = 0.0  # Of the workers.
    export: float = 0.0
    set_up: dict[int, float] = field(default_factory=dict)  # By phase: until its first step.
    epochs: dict[int, dict[str, float]] = field(default_factory=dict)  # By phase, then by cause.
    # A worker's seconds for an image, in a trial of Tune's and with one setting.
    trial: float = 0.0
    caption: float = 0.0


def fixed_lengths(config: Config, captions: list[ParsedCaption]) -> dict[str, Any]:
    """Decoding settings with which any model searches for as long as a trained one would.

    A model that has hardly trained ends its captions at once, or never. A pretrained one is apt.
    """
    capabilities = config.model.capabilities
    if capabilities.pretrained:
        return {}
    sentences = [one for caption in captions for one in caption.parts.sentences()]
    words = fmean(len(one.words()) for one in sentences)
    heads = fmean(len(one.skeleton) for one in sentences) if capabilities.attributes else words
    return {
        "skeleton_gamma": _NEVER_END,
        "skeleton_words": min(round(heads) + 2, config.decode.skeleton_words),
        "attribute_gamma": _NEVER_END,
        "attribute_words": min(math.ceil(words / heads - 1), config.decode.attribute_words),
        "stop_threshold": 1,
        "sentences": min(round(len(sentences) / len(captions)), config.decode.sentences),
    }


def time_training(
    plan: TrainingPlan, numbers: range, pool: Pool, cluster: Cluster, grids: Grids
) -> TrainTimes:
    """Times one of the plan's rounds. With `grids`, it also times decoding with the result."""
    posted: list[tuple[TrainTimes, float]] = []
    started = time.monotonic()
    with node_cache() as cache:
        work = partial(_work, replace(plan, cache=cache), numbers, pool, grids)
        run_workers(
            cluster, pool, plan.folder.parent / f"round-{numbers.start}", work, posted.append
        )
    times, working = posted[-1]
    times.start_up = time.monotonic() - started - working
    if numbers.stop == len(plan.args.phases):
        started, model = time.monotonic(), ModelFolder(plan.folder.parent / "model")
        model.save(plan.best_model(), plan.data.encoder, plan.args.decode)
        times.export = time.monotonic() - started
    return times


def tuning_grids(config: Config, lengths: dict[str, Any]) -> Grids:
    between, within = map(combinations, config.model.search_space(config.tune, config.decode))
    return [[trial | step | lengths for step in within] for trial in between]


def _work(plan: TrainingPlan, numbers: range, pool: Pool, grids: Grids, post: OnStatus) -> None:
    started, times = time.monotonic(), TrainTimes()
    device = setup_device(pool.gpus > 0, pool.threads)
    with plan.cache.held():
        for number in numbers:
            times.set_up[number], times.epochs[number] = _time_phase(plan, number, device, pool)
    if grids:
        each = times.epochs[number]["validation"] * pool.size / plan.data.size("val")
        times.trial, times.caption = _time_decoding(plan, grids, device, each)
    distributed.barrier()
    if distributed.get_rank() == 0:
        post((times, time.monotonic() - started))


class _EpochTimer:
    """The loop's callback, for a single epoch of that many steps."""

    def __init__(self, steps: int, device: torch.device) -> None:
        self.steps, self.device = steps, device
        self.started, self.first_and_last = time.monotonic(), list[float]()

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        if state.step in (1, self.steps):
            if self.device.type == "cuda":  # The host runs ahead of it.
                torch.cuda.synchronize(self.device)
            self.first_and_last.append(time.monotonic())

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        self.ended, self.speed = time.monotonic(), speed


def _time_phase(
    plan: TrainingPlan, number: int, device: torch.device, pool: Pool
) -> tuple[float, dict[str, float]]:
    """The seconds until the phase's first step, and those of a whole epoch by their cause."""
    assert isinstance(plan.data, RepeatedIndex)
    batch, validation_images = plan.args.train.images_per_step(0), plan.data.size("val")
    all_steps = math.ceil(plan.data.size("train") / batch)
    steps, images = _FIRST_STEPS, min(_FIRST_VALIDATION_IMAGES * pool.size, validation_images)
    share = min(2 / len(plan.args.phases), 1)  # Many phases get less time each.
    set_up = None
    while True:
        if distributed.get_rank() == 0:
            plan.checkpoints(plan.args.phases[number]).folder.remove()
        distributed.barrier()
        data = replace(plan.data, sizes={"train": steps * batch, "val": images})
        timer, feed = _EpochTimer(steps, device), ray_feed(parallelism.readers(pool))
        loop.train(replace(plan, data=data), range(number, number + 1), device, feed, timer)
        first, last = timer.first_and_last
        # All workers must come to the same sizes.
        spans = distributed.all_gather([(last - first, timer.ended - last)])
        stepping, validating = np.max(spans, axis=0).tolist()
        set_up = set_up or first - timer.started
        more_steps = _grown(steps, all_steps, stepping, share * _SECONDS_OF_STEPS)
        more_images = _grown(images, validation_images, validating, share * _SECONDS_OF_VALIDATION)
        if (more_steps, more_images) == (steps, images):
            break
        steps, images = more_steps, more_images

    step = stepping / (steps - 1)
    whole = steps * batch / timer.speed["images_per_second"]
    # The wait for the first batch belongs to the set-up.
    waited = timer.speed["waiting"] * whole - (whole - steps * step)
    feeding = min(max(waited / steps, 0), step)
    exchange = min(_time_exchange(plan, number, device), step - feeding)
    causes = {"the step": step - feeding - exchange, "the feed": feeding}
    causes["exchanging gradients"] = exchange
    epoch = {cause: seconds * all_steps for cause, seconds in causes.items()}
    epoch["validation"] = validating * validation_images / images
    return set_up, epoch


def _grown(count: int, most: int, seconds: float, wanted: float) -> int:
    """How many of something to time next, if `count` of them took `seconds`."""
    if count >= most or seconds >= wanted / 2:
        return count
    return min(math.ceil(count * min(wanted / seconds, _MOST_GROWTH)), most)


def _time_exchange(plan: TrainingPlan, number: int, device: torch.device) -> float:
    """The seconds that the workers take to add up as many numbers as a step has gradients."""
    if distributed.get_world_size() == 1:
        return 0.0
    weights = step_costs(plan, range(number, number + 1))[0].trained_weights
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    gradients, seconds = torch.zeros(weights, dtype=dtype, device=device), []
    for _ in range(_EXCHANGES_TIMED):
        started = time.monotonic()
        distributed.all_reduce(gradients)[0].item()
        seconds.append(time.monotonic() - started)
    return min(seconds)


def _time_decoding(
    plan: TrainingPlan, grids: Grids, device: torch.device, guess: float
) -> tuple[float, float]:
    """Seconds an image for the mean trial, and for one setting. `guess` is roughly the latter."""
    model, decode = plan.best_model().to(device), plan.args.decode.updated(plain=True)
    features = plan.data.blocks("train")[0].read().features

    def seconds(grid: list[dict[str, Any]]) -> float:
        some = features[: math.ceil(_SECONDS_A_SEARCH / guess)]
        started = time.monotonic()
        list(model.generate_grid(some, [decode.updated(**settings) for settings in grid]))
        return (time.monotonic() - started) / len(some)

    return fmean(map(seconds, spread(grids, _TRIALS_TIMED))), seconds([{}])
