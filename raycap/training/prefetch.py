"""Fetching batches a step ahead, and measuring how long the loop waits for them all the same."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from raycap.data.loader.batches import Batch
from raycap.models.devices import to_device
from raycap.training import distributed

DeviceBatch = tuple[Batch, Tensor]  # The tensor is the batch's features or pixels, on the device.


def prefetched(batches: Iterator[Batch], device: torch.device) -> Iterator[DeviceBatch]:
    """A thread unpacks the next batch. For a GPU it pins and copies it, on a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch() -> DeviceBatch | None:
        if (batch := next(batches, None)) is None:
            return None
        if stream is None:
            return batch, to_device(batch.features, device)
        with torch.cuda.stream(stream):
            inputs = to_device(batch.features, device)
        stream.synchronize()
        # Or the next copy could be given this memory while a step still reads it.
        inputs.record_stream(torch.cuda.default_stream(device))
        return batch, inputs

    # A new thread starts on GPU 0, where pinning memory would give every rank a context.
    choose_gpu = partial(torch.cuda.set_device, stream.device) if stream is not None else None
    with ThreadPoolExecutor(1, initializer=choose_gpu) as thread:
        future = thread.submit(fetch)
        while ready := future.result():
            future = thread.submit(fetch)
            yield ready


class ThroughputMeter:
    """The speed of an epoch's steps, or of those since a resume. Validation is left out."""

    def __init__(self) -> None:
        self.started, self.waited, self.images = time.monotonic(), 0.0, 0

    def measure(self, batches: Iterator[DeviceBatch]) -> Iterator[DeviceBatch]:
        requested = self.started
        for ready in batches:
            self.waited += time.monotonic() - requested
            self.images += len(ready[1]) if ready[0].weight else 0
            yield ready
            requested = time.monotonic()

    def summary(self) -> dict[str, float]:
        """`waiting` is the share of the worker that waited longest."""
        seconds = max(time.monotonic() - self.started, 1e-9)
        rates, waits = zip(*distributed.all_gather([(self.images, self.waited)]), strict=True)
        return {"images_per_second": sum(rates) / seconds, "waiting": min(max(waits) / seconds, 1)}
