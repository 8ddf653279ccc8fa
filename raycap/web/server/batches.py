"""The model's thread: which requests it takes together, in which order, and for how long.

A batch is whatever arrived while the model was busy, so a lone client waits for nobody. A request
that asks for more than the model's own search may cost hundreds of times as much. It runs alone and
within a time limit, and takes turns with the batches, so that it delays them only that long.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from raycap.captioner import CaptionEngine, CaptionJob
from raycap.models.generation.stopping import stopping_when

# The settings with which a search's cost grows.
_SIZES = (
    "skeleton_beam",
    "attribute_beam",
    "candidates",
    "skeleton_words",
    "attribute_words",
    "sentences",
    "max_tokens",
)


@dataclass(eq=False)
class _Waiting:
    job: CaptionJob
    finished: Future[None] = field(default_factory=Future)  # Cancelled if its client leaves.


class Batcher:
    def __init__(self, engine: CaptionEngine, batch_size: int, max_seconds: float) -> None:
        self.engine, self.batch_size, self.max_seconds = engine, batch_size, max_seconds
        self.images_encoded = self.encoder_batches = 0
        self.ordinary: deque[_Waiting] = deque()
        self.costly: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "model")

    async def run(self, job: CaptionJob) -> None:
        """Give the job captions or an error, or neither if its time ran out. Cancel to drop it."""
        waiting, queue = _Waiting(job), self.costly if self._is_costly(job) else self.ordinary
        queue.append(waiting)
        self._thread.submit(self._take_turns)
        try:
            await asyncio.wrap_future(waiting.finished)
        finally:
            with contextlib.suppress(ValueError):  # The model has taken it.
                queue.remove(waiting)

    def _is_costly(self, job: CaptionJob) -> bool:
        asked, tuned = job.settings, self.engine.tuned
        is_larger = any((getattr(asked, x) or 0) > (getattr(tuned, x) or 0) for x in _SIZES)
        return is_larger or job.count > 1 or bool(asked.constraints)

    def _take_turns(self) -> None:
        """Called once for each job, so it finds none waiting if earlier turns took them all."""
        self._run_batch(_taken(self.ordinary, self.batch_size), math.inf)
        self._run_batch(_taken(self.costly, 1), self.max_seconds)

    def _run_batch(self, batch: list[_Waiting], seconds: float) -> None:
        deadline = time.monotonic() + seconds

        def is_over() -> bool:
            return time.monotonic() > deadline or all(one.finished.cancelled() for one in batch)

        if not batch:
            return
        new_images = sum(not one.job.features for one in batch)
        self.images_encoded += new_images
        self.encoder_batches += bool(new_images)
        with stopping_when(is_over):
            self.engine.run([one.job for one in batch])
        for one in batch:
            if one.finished.set_running_or_notify_cancel():
                one.finished.set_result(None)


def _taken(queue: deque[_Waiting], most: int) -> list[_Waiting]:
    batch: list[_Waiting] = []
    with contextlib.suppress(IndexError):  # The event loop may empty the queue at any moment.
        while len(batch) < most:
            batch.append(queue.popleft())
    return batch
