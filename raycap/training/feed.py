"""A worker's batches of one phase, and their way to its device."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from raycap.data.batching import read_ahead
from raycap.data.loader import Batch, EpochSampler, PixelLoader, ReadTask, TableReader
from raycap.data.loader.order import BatchLayout
from raycap.models.base import CaptionModel
from raycap.models.devices import to_device
from raycap.models.vision.encoder import ImageEncoder
from raycap.training import distributed as dist
from raycap.training.checkpoints import TrainerState
from raycap.training.plan import TrainingPlan

# Turns an epoch's tasks into their tables, in order: in this process or in others.
Feed = Callable[[list[ReadTask], TableReader], Iterator[pa.Table]]


def read_locally(tasks: list[ReadTask], read: TableReader) -> Iterator[pa.Table]:
    return (table for task in tasks for table in read(task))


def phase_batches(
    plan: TrainingPlan,
    number: int,
    state: TrainerState,
    batch_size: int,
    model: CaptionModel,
    encoder: ImageEncoder | None,
    feed: Feed,
) -> Generator[Iterator[Batch], None, None]:
    """The batches of each epoch that is left of phase `number`. With `encoder`, they hold pixels.

    All epochs are one stream, which is read ahead, so the next epoch's feed starts during this
    one's last steps. Use up each epoch before taking the next. Closing it stops the reading.
    """
    phase, seed = plan.args.phases[number], plan.args.seed
    blocks, rank, workers = plan.data.blocks("train"), dist.get_rank(), dist.get_world_size()
    collator = model.collator(plan.args.of_phase(phase).train.max_words)
    photos = PixelLoader(plan.shards, encoder.transform, None, plan.cache) if encoder else None
    reader = TableReader.of(collator, plan.data.shape, plan.cache, photos, phase.is_self_critical)
    # A phase that began with the order of the one before would fit those batches twice over.
    earlier = sum(x.epochs for x in plan.args.phases[:number])
    first_steps = dict.fromkeys(range(earlier + state.epoch, earlier + phase.epochs), 0)
    first_steps[earlier + state.epoch] = state.step

    def tables() -> Iterator[pa.Table]:
        for epoch, first_step in first_steps.items():
            sampler = EpochSampler.of(blocks, batch_size, seed, epoch)
            if tasks := sampler.tasks(rank, workers, first_step, reader.task_images):
                cropping = photos and replace(photos, crop_seed=(seed, epoch))
                yield from feed(tasks, replace(reader, photos=cropping))

    steps = BatchLayout(plan.data.size("train"), batch_size).steps
    batches = (batch for table in read_ahead(tables()) for batch in reader.batches(table, collator))
    with closing(batches):
        for first_step in first_steps.values():
            yield itertools.islice(batches, steps - first_step)


def prefetched(batches: Iterator[Batch], device: torch.device) -> Iterator[tuple[Batch, Tensor]]:
    """Each batch with its features or pixels on the device, fetched a step ahead by a thread."""
    if device.type != "cuda":
        return read_ahead((batch, to_device(batch.features, device)) for batch in batches)
    stream = torch.cuda.Stream(device)

    def copied() -> Iterator[tuple[Batch, Tensor]]:
        # A new thread starts on GPU 0, where pinning memory would give every rank a context.
        torch.cuda.set_device(stream.device)
        for batch in batches:
            with torch.cuda.stream(stream):
                inputs = to_device(batch.features, device)
            stream.synchronize()
            # Or the next copy could be given this memory while a step still reads it.
            inputs.record_stream(torch.cuda.default_stream(device))
            yield batch, inputs

    return read_ahead(copied())
