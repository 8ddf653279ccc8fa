"""The training loop in Ray actors of one thread, on a generated cache of Flickr8k's proportions."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import ray
import torch.distributed as dist

from benchmarks.speed.workload import CAPTIONS_PER_IMAGE, caption_lengths
from raycap.config import Phase
from raycap.data.cache.files import CachedSample, ShardFiles, write_captions, write_features
from raycap.data.cache.index import DatasetIndex, shard_stats
from raycap.data.loader import Batch, ReadTask
from raycap.data.samples import Entry
from raycap.data.splits import SplitRule
from raycap.models.devices import setup_device
from raycap.recipes import load_config
from raycap.stages.train.workers import ray_feed
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from raycap.training import loop
from raycap.training.checkpoints import TrainerState
from raycap.training.feed import read_locally
from raycap.training.plan import TrainingPlan

SHAPE = (49, 384)
_SKELETON_WORDS, _ATTRIBUTE_WORDS = 2000, 1200
_IMAGES_A_SHARD = 128

Speed = dict[str, float]


def generated_training(folder: Location, images: int) -> TrainingPlan:
    """The default recipe, with next to no validation."""
    rng, files = np.random.default_rng(0), []
    for shard, size in enumerate([2] + [_IMAGES_A_SHARD] * (images // _IMAGES_A_SHARD)):
        rows = [_row(rng, f"{shard}-{n}", "train" if shard else "val") for n in range(size)]
        files.append(ShardFiles(folder / f"c{shard}.parquet", folder / f"f{shard}.parquet"))
        write_captions(files[-1].captions, rows, [])
        grids = ((row.key, rng.standard_normal(SHAPE).astype(np.float16)) for row in rows)
        write_features(files[-1].features, grids, SHAPE, [])
    counts = [shard_stats(shard, SplitRule(), None).blocks for shard in files]
    sizes = {"skeleton": _SKELETON_WORDS, "attributes": _ATTRIBUTE_WORDS}
    words = {part: {f"w{n}": 10 for n in range(size)} for part, size in sizes.items()}
    index = DatasetIndex("bench", files, counts, SplitRule(), None, folder, SHAPE, words, [])
    return TrainingPlan(load_config("paper", {"train.batch_size": 32}).training, index, folder)


def _row(rng: np.random.Generator, key: str, split: str) -> CachedSample:
    def words(count: int, known: int) -> list[str]:
        return [f"w{number}" for number in rng.integers(known, size=count)]

    parses = []
    for length in caption_lengths(CAPTIONS_PER_IMAGE, rng) * 2 // 3:
        attributes = [words(n, _ATTRIBUTE_WORDS) for n in rng.poisson(0.5, length)]
        parses.append(Decomposition(words(length, _SKELETON_WORDS), attributes))
    return CachedSample(key, Entry(key, key, [parse.text() for parse in parses], split), parses)


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, training: TrainingPlan) -> None:
        self.training, self.device = training, setup_device(gpu=False, threads=1)

    def train(self, feeds: list[str], meeting: str | None = None, rank: int = 0) -> list[Speed]:
        """An epoch for each of `feeds`, "ray" or "memory". With a `meeting`, as one of two."""
        self.feeds, self.speeds = iter(feeds), list[Speed]()
        self.batches: list[Batch] = []
        args, phase = self.training.args, Phase(epochs=len(feeds), patience=len(feeds))
        args = replace(args, train=args.train.model_copy(update={"phases": [phase]}))
        folder = self.training.folder / (meeting or uuid.uuid4().hex)
        if meeting:
            dist.init_process_group("gloo", f"file://{folder.path}.store", rank=rank, world_size=2)
        training = replace(self.training, args=args, folder=folder)
        loop.train(training, range(1), self.device, self._feed, self)
        if meeting:
            dist.destroy_process_group()
        return self.speeds

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        pass

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: Speed) -> None:
        self.speeds.append(speed)

    def _feed(
        self, tasks: list[ReadTask], read: Callable[[ReadTask], Iterable[Batch]]
    ) -> Iterator[Batch]:
        """The first epoch fills the memory, so it is not one to count."""
        self.batches = self.batches or list(read_locally(tasks, read))
        return ray_feed(2)(tasks, read) if next(self.feeds) == "ray" else iter(self.batches)


def together(workers: list[ray.actor.ActorHandle], feeds: list[str]) -> list[Speed]:
    """Two workers under DDP."""
    meeting = uuid.uuid4().hex
    return ray.get([one.train.remote(feeds, meeting, n) for n, one in enumerate(workers)])[0]
