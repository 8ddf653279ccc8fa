"""Self-critical training (Rennie et al. 2017): the model's own samples, weighted by their reward.

A sample's baseline is the mean reward of its image's other samples (Luo 2020), which saves a
greedy search. The reward is that of the whole text, so every part that wrote some of it learns.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from raycap.config import Phase, TrainingArguments
from raycap.data.cache import Block, sample_of
from raycap.data.loader import Batch
from raycap.metrics.scorer import NgramIndex, NgramWeights, PairIndex
from raycap.models.base import CaptionModel
from raycap.text.decompose import Decomposition, ParsedCaption

# About this many training images give CIDEr-D its weights, which bounds the table of n-grams.
_IMAGES_FOR_WEIGHTS = 20_000
# Unless each sentence's end is scored as a word, "a man with a" earns more than "a man".
_END = "<end>"

Texts = Sequence[Sequence[ParsedCaption]]  # Some for each image.


class Reward:
    """CIDEr, plus `pairs_weight` times Pairs."""

    def __init__(self, training: list[Block], pairs_weight: float = 0.0) -> None:
        parses = [row.parses for row in sample_of(training, _IMAGES_FOR_WEIGHTS)]
        self.weights = NgramWeights([list(map(_ended, image)) for image in parses])
        self.pairs = PairIndex(x for image in parses for x in image) if pairs_weight else None
        self.pairs_weight = pairs_weight

    def __call__(self, samples: Texts, texts: Texts) -> np.ndarray:
        """Equally many samples of each image, against its texts -> [images, samples]."""
        drawn = [sample.parts for image in samples for sample in image]
        ended = [[_ended(text.parts) for text in image] for image in texts]
        references = [image for image in ended for _ in samples[0]]  # Once for each sample.
        _, rewards = NgramIndex(references, self.weights).compare(list(map(_ended, drawn)))
        if self.pairs:
            pairs = [self.pairs.of_references(x.parts.words() for x in image) for image in texts]
            truths = [image for image in pairs for _ in samples[0]]
            rewards += self.pairs_weight * self.pairs.score([x.words() for x in drawn], truths)
        return rewards.reshape(len(samples), -1)


class SelfCritical:
    def __init__(
        self, model: CaptionModel, reward: Reward, phase: Phase, args: TrainingArguments
    ) -> None:
        self.model, self.reward, self.phase = model, reward, phase
        self.settings = args.decode.for_sampling(phase.temperature)
        # No sample is truncated.
        self.collator = model.collator(max(args.train.max_words, args.decode.max_words))

    def sample_batch(self, batch: Batch, features: np.ndarray | Tensor) -> tuple[Batch, np.ndarray]:
        """A batch of weighted samples and references, and the samples' rewards."""
        references = batch.references
        if references is None:  # A placeholder, which counts for nothing.
            return batch, np.zeros(0)
        count, weight = self.phase.samples, self.phase.reference_weight
        samples = self.model.eval().generate(features, self.settings, count)
        rewards = self.reward(samples, references)
        baselines = (rewards.sum(1, keepdims=True) - rewards) / (count - 1)
        texts, weights = [], []
        for drawn, advantages, truths in zip(samples, rewards - baselines, references, strict=True):
            kept = truths if weight else []
            texts.append([*drawn, *kept])
            weights += [*advantages, *[weight] * len(kept)]
        weighted = Batch.of(
            batch.features, texts, self.collator, advantages=np.array(weights, "f4")
        )
        return weighted, rewards


def _ended(text: Decomposition) -> list[str]:
    return [word for sentence in text.sentences() for word in (*sentence.words(), _END)]
