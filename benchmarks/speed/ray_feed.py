"""The feed through Ray Data, against PyTorch's DataLoader over memory-mapped arrays.

Each has two readers and feeds a model that costs nothing. Rates are for each CPU-second of all
processes, Ray's own included, in the epochs after the first.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks.speed.on_ray import own_ray
from benchmarks.speed.timing import Options, Result
from benchmarks.speed.workers import generated_training
from raycap.config import Phase
from raycap.models.generation.config import PAD
from raycap.runtime.feed import node_cache
from raycap.stages.train.workers import ray_feed
from raycap.training import TrainerState, TrainingPlan
from raycap.training.feed import phase_batches, prefetched

_BATCH, _READERS, _SHAPE = 256, 2, (1, 768)


def measure(options: Options) -> Result:
    images, epochs = (4096, 2) if options.quick else (32_768, 6)
    with own_ray() as (_, folder), node_cache() as cache, cache.held():
        plan = replace(generated_training(folder, images, 2048, _SHAPE), cache=cache)
        arrays = MappedArrays.of(plan, Path(folder.path))
        # One more epoch is read ahead, as much as was before the timing began.
        feed = ours(plan, epochs + 2)
        first = cpu_seconds([next(feed)])
        later = cpu_seconds(next(feed) for _ in range(epochs))
        del feed
    loader = data_loader(arrays, _READERS)
    cpu_seconds([loader])
    theirs = cpu_seconds([loader] * epochs)
    notes = f"the first epoch, which starts the readers and tokenises, {images / first:,.0f}"
    return Result("images", images * epochs / later, images * epochs / theirs, notes=notes)


def ours(plan: TrainingPlan, epochs: int) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Each epoch's batches, as features, skeletons and attributes."""
    train = plan.args.train.model_copy(update={"phases": [Phase(epochs=epochs)]})
    plan = replace(plan, args=replace(plan.args, train=train))
    model, feed = plan.new_model(0), ray_feed(_READERS)
    for batches in phase_batches(plan, 0, TrainerState(), _BATCH, model, None, feed):
        yield (
            (features, batch.targets.skeleton, batch.targets.attributes)
            for batch, features in prefetched(batches, torch.device("cpu"))
        )


@dataclass
class MappedArrays(Dataset[tuple[np.ndarray, ...]]):
    """Features and padded ids, with a row for each image. It takes a whole batch's indices."""

    arrays: list[np.ndarray]

    @classmethod
    def of(cls, plan: TrainingPlan, folder: Path) -> Self:
        collator = plan.new_model(0).collator(plan.args.train.max_words)
        blocks = [block.read() for block in plan.data.blocks("train")]
        targets = [collator([captions]) for block in blocks for captions in block.captions]
        arrays = [np.concatenate([block.features for block in blocks])]
        for ids in ([x.skeleton for x in targets], [x.attributes for x in targets]):
            padded = np.full((len(ids), *np.max([x.shape for x in ids], 0)), PAD, np.int32)
            for row, of_image in zip(padded, ids, strict=True):
                row[: of_image.shape[0], : of_image.shape[1]] = of_image
            arrays.append(padded)
        for number, array in enumerate(arrays):
            np.save(folder / f"{number}.npy", array)
        return cls([np.load(folder / f"{number}.npy", mmap_mode="r") for number in range(3)])

    def __getitem__(self, images: list[int]) -> tuple[np.ndarray, ...]:
        features, *ids = (np.asarray(array[images]) for array in self.arrays)
        return features, *(x.reshape(-1, x.shape[2]).astype(np.int64) for x in ids)


def data_loader(arrays: MappedArrays, workers: int) -> DataLoader[Any]:
    sampler = BatchSampler(RandomSampler(range(len(arrays.arrays[0]))), _BATCH, drop_last=False)
    # Forked workers share the maps, where others would be sent copies of the arrays.
    forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    return DataLoader(arrays, None, sampler=sampler, num_workers=workers, **forked)  # type: ignore[arg-type]


def cpu_seconds(epochs: Iterable[Iterable[Any]]) -> float:
    """What this process and all below it spend while those epochs are used up."""

    def spent() -> float:
        total = time.process_time()
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(child.cpu_times()[:4])
        return total

    before = spent()
    for batches in epochs:
        for _ in batches:
            pass
    return spent() - before
