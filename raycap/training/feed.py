"""A worker's batches of one epoch, and their way to its device."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from raycap.data.batching import read_ahead
from raycap.data.loader import Batch, EpochSampler, PixelLoader, ReadTask, read_batches
from raycap.models.base import CaptionModel
from raycap.models.devices import to_device
from raycap.models.vision.encoder import ImageEncoder
from raycap.training import distributed as dist
from raycap.training.checkpoints import TrainerState
from raycap.training.plan import TrainingPlan

Read = Callable[[ReadTask], Iterable[Batch]]
# Turns tasks into their batches, in order: in this process or in others.
Feed = Callable[[list[ReadTask], Read], Iterator[Batch]]


def read_locally(tasks: list[ReadTask], read: Read) -> Iterator[Batch]:
    return (batch for task in tasks for batch in read(task))


def epoch_batches(
    plan: TrainingPlan,
    number: int,
    state: TrainerState,
    batch_size: int,
    model: CaptionModel,
    encoder: ImageEncoder | None,
    feed: Feed,
) -> Iterator[Batch]:
    """What is left of the epoch that phase `number` is in. With `encoder`, batches hold pixels."""
    phase = plan.args.phases[number]
    seed, shape = plan.args.seed, plan.data.shape
    # A phase that began with the order of the one before would fit those batches twice over.
    epoch = state.epoch + sum(x.epochs for x in plan.args.phases[:number])
    pixels = None
    if encoder:
        pixels = PixelLoader(plan.shards, encoder.transform, (seed, epoch))
    sampler = EpochSampler.of(plan.data.blocks("train"), batch_size, seed, epoch)
    workers, image_bytes = dist.get_world_size(), 2 * math.prod(shape)
    tasks = sampler.tasks(dist.get_rank(), workers, state.step, bool(pixels), image_bytes)
    collator = model.collator(plan.args.of_phase(phase).train.max_words)
    read = partial(read_batches, collator, shape, pixels, phase.is_self_critical)
    return feed(tasks, read) if tasks else iter(())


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
