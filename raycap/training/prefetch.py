"""Fetching batches a step ahead, and measuring how long the loop waits for them all the same."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from raycap.data.loader.batches import Batch
from raycap.models.devices import to_device
from raycap.training import distributed

Fed = tuple[Batch, Tensor]  # The tensor is the batch's features or pixels, on the device.


def prefetched(batches: Iterator[Batch], device: torch.device) -> Iterator[Fed]:
    """A thread unpacks the next batch. For a GPU it pins and copies it, on a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch() -> Fed | None:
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

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(fetch)
        while fed := coming.result():
            coming = thread.submit(fetch)
            yield fed


class ThroughputMeter:
    """Of an epoch's steps, or of those since a resume. Validation is left out."""

    def __init__(self) -> None:
        self.started, self.waited, self.images = time.monotonic(), 0.0, 0

    def timing(self, batches: Iterator[Fed]) -> Iterator[Fed]:
        asked = self.started
        for fed in batches:
            self.waited += time.monotonic() - asked
            self.images += len(fed[1]) if fed[0].weight else 0
            yield fed
            asked = time.monotonic()

    def summary(self) -> dict[str, float]:
        """`waiting` is the share of the worker that waited longest."""
        seconds = max(time.monotonic() - self.started, 1e-9)
        rates, waits = zip(*distributed.gathered([(self.images, self.waited)]), strict=True)
        return {"images_per_second": sum(rates) / seconds, "waiting": min(max(waits) / seconds, 1)}
