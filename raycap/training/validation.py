"""Validation loss and decoded scores. Workers share the images, and each scores the whole set."""

from collections.abc import Collection, Iterable
from functools import partial
from statistics import fmean

import numpy as np
import torch

from raycap.config import Config
from raycap.data.cache.index import Samples
from raycap.data.loader.batches import collate
from raycap.metrics.endings import ends_badly
from raycap.metrics.scorer import Scorer
from raycap.models.devices import autocast
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.refinement import RefinementCache
from raycap.text.decompose import Decomposition
from raycap.training import distributed

_LOSS_BATCH = 32


@torch.no_grad()
def validate(
    decoder: Decoder,
    mine: Iterable[Samples],
    config: Config,
    parts: Collection[str],
    refinements: RefinementCache,
    skeletons_only: bool,
) -> dict[str, float]:
    """Before the Attr-LSTM has trained, only skeletons can be compared: `skeletons_only`."""

    def words(parse: Decomposition) -> list[str]:
        if skeletons_only:
            return [word for sentence in parse.sentences() for word in sentence.skeleton]
        return parse.words()

    decoder.eval()
    settings = config.decode.updated(attribute_words=0 if skeletons_only else None)
    judged, losses = [], []
    for rows in mine:
        for row, caption in zip(rows.parsed, decoder.decode(rows.features, settings), strict=True):
            broken = ends_badly(caption.parts.text())
            judged.append((words(caption.parts), list(map(words, row.parses)), broken))
        for some in rows.in_batches(_LOSS_BATCH):
            batch = collate(some, decoder.vocabularies, config.train.max_words)
            with autocast(decoder.device):
                found = decoder(batch, parts, partial(refinements.refine, batch))
            losses += [(float(total), tokens) for total, tokens in found.values()]
    candidates, references, breaks = zip(*distributed.gathered(judged), strict=True)
    total, tokens = np.sum(distributed.gathered(losses), axis=0).tolist()
    endings = {"bad_endings": fmean(breaks)}
    return {"validation_loss": total / tokens} | Scorer(references).score(candidates) | endings
