"""BLEU, ROUGE-L and CIDEr-D on references that are already indexed, against pycocoevalcap."""

import contextlib
import io

import numpy as np
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from benchmarks.speed.timing import Options, Result, interleaved, seconds
from benchmarks.speed.workload import CAPTIONS_PER_IMAGE, WORDS, caption_lengths
from raycap.metrics.scorer import METRICS, Scorer

# The share of a caption's words that are taken, in place, from a sentence of its image.
_SHARED = 0.55


def measure(options: Options) -> Result:
    images, cpu = 500 if options.quick else 5000, torch.device("cpu")
    candidates, references = generated_captions(images)
    guesses = {n: [" ".join(words)] for n, words in enumerate(candidates)}
    truths = {n: [" ".join(words) for words in group] for n, group in enumerate(references)}
    scorer, ours = Scorer(references), {}
    theirs: dict[str, float] = {}

    def score() -> None:
        ours.update(scorer.score(candidates))

    def baseline() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            bleu, *rest = (m.compute_score(truths, guesses)[0] for m in (Bleu(4), Rouge(), Cider()))
        theirs.update(zip(METRICS, [*bleu, *rest], strict=True))

    mine, published = interleaved([score, baseline], 1 if options.quick else 3, cpu)
    cold = seconds(lambda: Scorer(references).score(candidates), cpu)
    gap = max(abs(ours[name] - theirs[name]) for name in METRICS)
    notes = f"scores within {gap:.0e}; {published / cold:.0f}× with the indexing"
    return Result("images", images / mine, images / published, notes=notes)


def generated_captions(images: int) -> tuple[list[list[str]], list[list[list[str]]]]:
    """Candidates and references, with words by Zipf's law."""
    rng, shape = np.random.default_rng(0), (images, 1 + CAPTIONS_PER_IMAGE)
    lengths = caption_lengths(shape[0] * shape[1], rng).reshape(shape)
    zipf = 1 / np.arange(1, WORDS + 1)
    own = rng.choice(WORDS, (*shape, lengths.max()), p=zipf / zipf.sum())
    ids = np.where(rng.random(own.shape) < _SHARED, own[:, :1], own)
    vocabulary = [f"w{word}" for word in range(WORDS)]  # A decoder's words are shared strings too.
    captions = [
        [[vocabulary[word] for word in row[:length]] for row, length in zip(*image, strict=True)]
        for image in zip(ids.tolist(), lengths.tolist(), strict=True)
    ]
    return [group[0] for group in captions], [group[1:] for group in captions]
