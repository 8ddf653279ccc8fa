"""Validation loss and decoded scores. Workers share the images, and each scores the whole set."""

from collections.abc import Iterable
from statistics import fmean

import numpy as np
import torch

from raycap.config import DecodeConfig
from raycap.data.cache import Samples
from raycap.data.loader.batches import Batch
from raycap.metrics.endings import ends_badly
from raycap.metrics.scorer import ValidationScorer
from raycap.models.base import CaptionModel
from raycap.models.devices import autocast, to_device
from raycap.training.distributed import all_gather

_LOSS_BATCH = 32


@torch.no_grad()
def validate(
    model: CaptionModel, shares: Iterable[Samples], decode: DecodeConfig, max_words: int
) -> dict[str, float]:
    collator, results, losses = model.eval().collator(max_words), [], []
    for samples in shares:
        settings, references = model.for_validation(decode.updated(plain=True), samples.captions)
        captions = model.generate_best(samples.features, settings)
        for caption, own in zip(captions, references, strict=True):
            parts = caption.parts
            results.append((parts.words(), [x.parts for x in own], ends_badly(parts.text())))
        for some in samples.in_batches(_LOSS_BATCH):
            batch = Batch(some.features, collator(some.captions))
            with autocast(model.device):
                found = model(batch, to_device(batch.features, model.device))
            losses += [(float(total), tokens) for total, tokens in found.values()]
    candidates, truths, bad_endings = zip(*all_gather(results), strict=True)
    total, tokens = np.sum(all_gather(losses), axis=0).tolist()
    endings = {"bad_endings": fmean(bad_endings)}
    return (
        {"validation_loss": total / tokens} | ValidationScorer(truths).score(candidates) | endings
    )
