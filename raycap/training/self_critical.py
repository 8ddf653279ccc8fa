"""Self-critical training (Rennie et al. 2017): the model's own samples, weighted by their reward.

A sample's baseline is the mean reward of its image's other samples (Luo 2020), which saves a
greedy search. The reward is that of the whole text, so every part that wrote some of it learns.
"""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from raycap.config import Config, Phase
from raycap.data.cache.index import Block, with_readers
from raycap.data.loader.batches import Batch, batch_of
from raycap.metrics.ngrams import NgramIndex
from raycap.models.skeleton_key.decoders import Decoder
from raycap.models.skeleton_key.generator import Generator
from raycap.text.decompose import Decomposition

# About this many training images give CIDEr-D its weights, which bounds the table of n-grams.
_IMAGES_FOR_WEIGHTS = 20_000
# Unless each sentence's end is scored as a word, "a man with a" earns more than "a man".
_END = "<end>"

Texts = list[list[Decomposition]]  # Some for each image.


class Reward:
    def __init__(self, training: list[Block]) -> None:
        stride = math.ceil(sum(block.count for block in training) / _IMAGES_FOR_WEIGHTS)
        blocks = with_readers(training[::stride])
        rows = (row for block, reader in blocks for row in block.read_parsed(reader))
        self.index = NgramIndex([list(map(_ended, row.parses)) for row in rows])

    def __call__(self, samples: Texts, texts: Texts) -> np.ndarray:
        """Equally many samples of each image, against its texts -> [images, samples]."""
        candidates = [_ended(sample) for some in samples for sample in some]
        references = [list(map(_ended, own)) for own in texts]
        repeated = [own for own in references for _ in samples[0]]
        return self.index.cider_against(candidates, repeated).reshape(len(samples), -1)


class SelfCriticalSampler:
    def __init__(self, decoder: Decoder, training: list[Block], phase: Phase, config: Config):
        self.decoder, self.count, self.reward = decoder, phase.samples, Reward(training)
        self.reference_weight, decode = phase.reference_weight, config.decode
        self.longest = max(config.train.max_words, decode.skeleton_words, decode.attribute_words)
        # From the model's own distribution: the dials and the ban on repeats belong to decoding.
        self.settings = decode.updated(
            top_p=1,
            temperature=phase.temperature,
            skeleton_gamma=0,
            attribute_gamma=0,
            stop_threshold=0.5,
            no_repeat=0,
        )

    def sampled(self, batch: Batch, features: np.ndarray | Tensor) -> tuple[Batch, np.ndarray]:
        """A batch of weighted samples and references, and the samples' rewards."""
        if batch.references is None:  # A placeholder, which counts for nothing.
            return batch, np.zeros(0)
        written = Generator([self.decoder.eval()]).write([features], self.settings, self.count)
        samples = [[caption.parts for caption in some] for some in written]
        rewards = self.reward(samples, batch.references)
        others = (rewards.sum(1, keepdims=True) - rewards) / (self.count - 1)
        advantages = (rewards - others).tolist()
        if self.reference_weight:
            for own, weights, theirs in zip(samples, advantages, batch.references, strict=True):
                own += theirs
                weights += [self.reference_weight] * len(theirs)
        taught = batch_of(batch.features, samples, self.decoder.vocabularies, self.longest)
        text = np.cumsum(taught.sentence == 0) - 1  # Of each sentence
        return replace(
            taught, advantage=np.concatenate(advantages, dtype=np.float32)[text]
        ), rewards


def _ended(text: Decomposition) -> list[str]:
    return [word for sentence in text.sentences() for word in (*sentence.words(), _END)]
