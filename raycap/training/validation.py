"""After each epoch, the workers share out the validation images, and each scores the whole set."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from raycap.config import DecodeConfig, TrainingArguments
from raycap.data.cache import Samples, first_images
from raycap.data.cache.files import ShardReader
from raycap.data.loader import Batch, PixelLoader
from raycap.errors import EmptyCaption
from raycap.metrics.scorer import ValidationScorer
from raycap.models.base import CaptionModel
from raycap.models.devices import autocast, to_device
from raycap.models.out_of_memory import in_parts_that_fit
from raycap.models.vision.encoder import ImageEncoder
from raycap.text.decompose import Decomposition
from raycap.text.tokens import ends_badly
from raycap.text.word_counts import english_warning
from raycap.training import distributed as dist
from raycap.training.plan import TrainingPlan


class Decoded(NamedTuple):
    """A validation image's caption, and what it is scored against."""

    caption: Decomposition
    references: list[Decomposition]


def validation_share(
    plan: TrainingPlan, args: TrainingArguments, encoder: ImageEncoder | None, batch_size: int
) -> Iterator[Samples]:
    """This worker's images. An `encoder` that learns must encode them again."""
    blocks = plan.validation
    if encoder or not blocks:  # Compacted blocks do not say in which shard their images lie.
        blocks = plan.data.blocks("val")
    blocks = first_images(blocks, args.train.validation_images)
    for block in blocks[dist.get_rank() :: dist.get_world_size()]:
        if not encoder:
            yield block.read(ShardReader(block.files, plan.cache))
            continue
        photos = PixelLoader(plan.shards, encoder.transform, cache=plan.cache)
        live = photos.read(block, range(block.count))
        encoded = [encoder.encode(some.features) for some in live.in_batches(batch_size)]
        yield Samples(live.parsed, np.concatenate(encoded))


@torch.no_grad()
def decode_samples(model: CaptionModel, samples: Samples, decode: DecodeConfig) -> list[Decoded]:
    settings, references = model.for_validation(decode.updated(plain=True), samples.captions)
    search = partial(model.generate_best, settings=settings)
    captions = chain.from_iterable(in_parts_that_fit(search, samples.features))
    return [
        Decoded(caption.parts, [text.parts for text in texts])
        for caption, texts in zip(captions, references, strict=True)
    ]


@torch.no_grad()
def validate(
    model: CaptionModel, shares: Iterable[Samples], args: TrainingArguments, batch_size: int
) -> dict[str, float]:
    """Bad endings are counted only for English, as their rule knows no other language."""
    collator = model.eval().collator(args.train.max_words)
    results: list[Decoded] = []
    losses: list[tuple[torch.Tensor, int]] = []
    for samples in shares:
        results += decode_samples(model, samples, args.decode)
        for some in samples.in_batches(batch_size):
            batch = Batch(some.features, collator(some.captions))
            with autocast(model.device):
                found = model(batch, to_device(batch.features, model.device))
            losses += found.values()
    captions, truths = zip(*dist.all_gather(results), strict=True)
    candidates = [caption.words() for caption in captions]
    if not any(candidates):  # If only some are empty, they score 0 and a later epoch may mend them.
        raise EmptyCaption("an empty caption for every validation image")
    sums = [(float(total), tokens) for total, tokens in losses]
    total, tokens = np.sum(dist.all_gather(sums), axis=0).tolist()
    scores = {"validation_loss": total / tokens, **ValidationScorer(truths).score(candidates)}
    words = Counter(word for texts in truths for parts in texts for word in parts.words())
    if args.text.language in ("auto", "en") and not english_warning(words):
        scores["bad_endings"] = fmean(ends_badly(caption.text()) for caption in captions)
    return scores
