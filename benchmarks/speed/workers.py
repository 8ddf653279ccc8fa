"""The training loop in Ray actors of one thread, on a generated cache of Flickr8k's proportions."""

import uuid
from dataclasses import replace

import numpy as np
import ray
import torch.distributed as dist

from benchmarks.speed.workload import CAPTIONS_PER_IMAGE, caption_lengths
from raycap.config import Phase
from raycap.data.cache import NodeCache
from raycap.data.cache.files import CachedSample, ShardFiles, write_captions, write_features
from raycap.data.cache.index import DatasetIndex
from raycap.data.samples import Entry
from raycap.models.devices import setup_device
from raycap.recipes import load_config
from raycap.storage import Location
from raycap.text.decompose import Decomposition
from raycap.training import loop
from raycap.training.checkpoints import TrainerState
from raycap.training.feed import read_locally
from raycap.training.plan import TrainingPlan

SHAPE = (49, 384)
_SKELETON_WORDS, _ATTRIBUTE_WORDS = 2000, 1200

Speed = dict[str, float]


def generated_training(
    folder: Location, images: int, shard_size: int = 128, shape: tuple[int, int] = SHAPE
) -> TrainingPlan:
    """The default recipe, with next to no validation."""
    rng, files = np.random.default_rng(0), []
    for shard, size in enumerate([2] + [shard_size] * (images // shard_size)):
        rows = [_row(rng, f"{shard}-{n}", "train" if shard else "val") for n in range(size)]
        files.append(ShardFiles(folder / f"c{shard}.parquet", folder / f"f{shard}.parquet"))
        write_captions(files[-1].captions, rows, [])
        grids = ((row.key, rng.standard_normal(shape).astype(np.float16)) for row in rows)
        write_features(files[-1].features, grids, shape, [])
    sizes = {"skeleton": _SKELETON_WORDS, "attributes": _ATTRIBUTE_WORDS}
    words = {part: {f"w{n}": 10 for n in range(size)} for part, size in sizes.items()}
    index = DatasetIndex.of("bench", files, folder, shape)
    index.word_counts = words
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

    def train(self, meeting: str | None = None, rank: int = 0) -> Speed:
        """The speed of the second of two epochs. With a `meeting`, as one of two workers."""
        args, phase = self.training.args, Phase(epochs=2, patience=2)
        args = replace(args, train=args.train.model_copy(update={"phases": [phase]}))
        folder = self.training.folder / (meeting or uuid.uuid4().hex)
        if meeting:
            dist.init_process_group("gloo", f"file://{folder.path}.store", rank=rank, world_size=2)
        training = replace(self.training, args=args, folder=folder, cache=NodeCache.new())
        with training.cache.held():
            loop.train(training, range(1), self.device, read_locally, self)
        training.cache.remove()
        if meeting:
            dist.destroy_process_group()
        return self.speed

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        pass

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: Speed) -> None:
        self.speed = speed


def together(workers: list[ray.actor.ActorHandle]) -> Speed:
    """Two workers that train one model."""
    meeting = uuid.uuid4().hex
    return ray.get([one.train.remote(meeting, n) for n, one in enumerate(workers)])[0]
