"""A training batch: features once an image, and all its captions as the model's own targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raycap.data.loader.pixels import PixelLoader
from raycap.data.loader.sampler import ReadTask
from raycap.text.decompose import Decomposition, ParsedCaption

# From each image's captions to targets. It is pickled for the readers, and should need no torch.
Collator = Callable[[Sequence[Sequence[ParsedCaption]]], Any]
_PLACEHOLDER = ParsedCaption(Decomposition.flat([""]))


@dataclass(frozen=True)
class Batch:
    features: np.ndarray  # fp16 [images, L, D], or in a live phase uint8 [images, S, S, 3].
    targets: Any
    weight: float = 1.0  # 0 for a placeholder.
    references: list[list[ParsedCaption]] | None = None  # For a self-critical reward.
    advantages: np.ndarray | None = None  # [captions] Multiplies each one's loss.


def read_batches(
    collator: Collator,
    shape: tuple[int, int],
    pixels: PixelLoader | None,
    keep_references: bool,
    task: ReadTask,
) -> Iterator[Batch]:
    for samples in task.read(pixels):
        if samples:
            captions = samples.captions
            references = captions if keep_references else None
            yield Batch(samples.features, collator(captions), references=references)
        else:  # A worker with no share of a short batch must still take the step with the others.
            blank = pixels.blank() if pixels else np.zeros((1, *shape), np.float16)
            yield Batch(blank, collator([[_PLACEHOLDER]]), weight=0.0)
