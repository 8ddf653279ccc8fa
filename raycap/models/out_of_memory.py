"""Going on with smaller batches when a device runs out of memory.

Each call starts from the whole batch again. That costs a few failed attempts, but one greedy
request does not slow those after it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from raycap.errors import RaycapError, first_line

Result = TypeVar("Result")


class DeviceOutOfMemory(RaycapError):
    """Not even one image fits. That is no fault of the image."""


def in_parts_that_fit(work: Callable[[Any], Result], batch: Any) -> list[Result]:
    """`work` on consecutive slices of `batch`: the whole, or halves, quarters and so on."""
    results, start, size = [], 0, len(batch)
    while start < len(batch):
        part = batch[start : start + size]
        try:
            results.append(work(part))
            start += len(part)
        except torch.OutOfMemoryError as error:
            if len(part) == 1:
                raise DeviceOutOfMemory(
                    "The GPU has too little free memory for even one image. End other programs "
                    "that use it, narrow the beams, or use the CPU (--device cpu, --no-gpu or "
                    f"resources.gpu=false). torch says: {first_line(error)}"
                ) from None
            size = (len(part) + 1) // 2
    return results
