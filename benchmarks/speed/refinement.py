"""Eq. 6 for one caption an image, against running the step again on every location."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed.textbook import Textbook
from benchmarks.speed.timing import Options, Result, compare_models
from benchmarks.speed.workload import imitate_training, new_batch, new_decoder
from raycap.models.devices import autocast
from raycap.models.skeleton_key.equations import post_word_alpha
from raycap.models.skeleton_key.sequences import PackedTokens, take
from raycap.models.skeleton_key.vocabulary import END


@torch.no_grad()
def measure(options: Options) -> Result:
    device = options.device
    decoder, lstm = new_decoder(device)
    imitate_training(lstm.eval())
    textbook, batch = Textbook(lstm), new_batch(4 if options.quick else 16, captions_per_image=1)
    features = torch.from_numpy(batch.features).to(device).float()
    targets = batch.targets
    # Both sides start from the states of this pass, and skip padding and end tokens.
    packed = PackedTokens.of(targets.skeleton, targets.image, device)
    trace = decoder.teacher_force(lstm.encode(features), targets.sentence, packed)
    tokens = np.flatnonzero(targets.skeleton[packed.row, packed.time] != END)
    by_step = np.split(tokens, np.bincount(packed.time[tokens]).cumsum()[:-1])

    def ours() -> Tensor:
        with autocast(device):
            return post_word_alpha(lstm, trace, tokens)

    def direct(now: np.ndarray) -> Tensor:
        values = take(trace.memory.values, packed.image[now])
        word = textbook.embedding(take(packed.inputs, now))
        before = take(trace.hidden_before, now), take(trace.cell_before, now)
        return textbook.post_word_alpha(values, word, before, take(trace.hidden, now))

    def baseline() -> Tensor:
        with autocast(device):
            return torch.cat(list(map(direct, by_step)))

    notes = f"maps within {(ours() - baseline()).abs().max():.0e}"
    return compare_models("words", len(tokens), ours, baseline, options, notes)
