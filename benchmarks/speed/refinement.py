"""Eq. 6 for one caption an image, against running the step again on every location."""

import torch
from torch import Tensor

from benchmarks.speed.textbook import Textbook
from benchmarks.speed.timing import Options, Result, compare_models
from benchmarks.speed.workload import imitate_training, new_batch, new_decoder
from raycap.models.devices import autocast
from raycap.models.skeleton_key.sequence import PackedTokens
from raycap.models.skeleton_key.vocabulary import END


@torch.no_grad()
def measure(options: Options) -> Result:
    (_, lstm), device = new_decoder(options.device), options.device
    imitate_training(lstm.eval())
    textbook, batch = Textbook(lstm), new_batch(4 if options.quick else 16, captions_per_image=1)
    arrays = (batch.features, batch.targets.image, batch.targets.skeleton)
    features, image, targets = (torch.from_numpy(array).to(device) for array in arrays)
    # Both sides start from the states of this pass, and skip padding and end tokens.
    trace = lstm(lstm.encode(features.float()), image, PackedTokens.of(targets))
    packing = trace.packed
    tokens = (packing.targets != END).nonzero().squeeze(1)
    by_step = tokens.split(packing.time[tokens].bincount().tolist())
    hidden, cell = map(torch.cat, zip(*trace.states_before, strict=True))

    def ours() -> Tensor:
        with autocast(device):
            return lstm.post_word_alpha(trace, tokens)

    def direct(now: Tensor) -> Tensor:
        values, word = trace.values[trace.image[now]], textbook.embedding(packing.inputs[now])
        return textbook.post_word_alpha(values, word, (hidden[now], cell[now]), trace.hidden[now])

    def baseline() -> Tensor:
        with autocast(device):
            return torch.cat(list(map(direct, by_step)))

    notes = f"maps within {(ours() - baseline()).abs().max():.0e}"
    return compare_models("words", len(tokens), ours, baseline, options, notes)
