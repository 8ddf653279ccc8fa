"""`Generator.generate` with beam 5, against the textbook's search of one image at a time."""

from statistics import fmean

import torch

from benchmarks.speed.textbook import Textbook
from benchmarks.speed.timing import Options, Result, compare_models
from benchmarks.speed.workload import imitate_training, new_batch, new_decoder
from raycap.config import DecodeConfig
from raycap.models.devices import autocast
from raycap.models.skeleton_key.generator import Generator

SETTINGS = DecodeConfig(skeleton_beam=5, skeleton_words=20, no_repeat=0, repeat_penalty=0)


def measure(options: Options) -> Result:
    decoder, lstm = new_decoder(options.device)
    imitate_training(lstm.eval())
    textbook, features = Textbook(lstm), new_batch(16 if options.quick else 64).features
    search = (SETTINGS.skeleton_beam, SETTINGS.skeleton_gamma, SETTINGS.skeleton_words)

    def ours() -> list[list[str]]:
        return [x.parts.skeleton for (x,) in Generator([decoder]).generate([features], SETTINGS)]

    def baseline() -> list[list[str]]:
        with autocast(options.device):
            images = torch.from_numpy(features).to(options.device)
            found = [textbook.beam_search(image, *search) for image in images]
        return list(map(decoder.vocabularies["skeleton"].decode, found))

    captions = ours()  # The first call also builds the table of words, once for a model.
    same = sum(mine == theirs for mine, theirs in zip(captions, baseline(), strict=True))
    notes = f"{same} of {len(captions)} captions equal, of {fmean(map(len, captions)):.1f} words"
    return compare_models("images", len(features), ours, baseline, options, notes)
