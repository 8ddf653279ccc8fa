"""Decoders as a search needs them: one or several, in batches that bound the memory.

The paper has one decoder. With several, each list here has an entry for each, and a search sees
the mean of their distributions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.generation.search import ensemble_of
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.sequences import Memory, SkeletonWords
from raycap.models.skeleton_key.vocabulary import START

Features = Sequence[np.ndarray | Tensor]  # [images, L, channels] for each member.
Start = tuple[Any, Any, Tensor]  # A search's model, its first state and its first tokens.

_BATCH = 64  # Images. Enough for fast matrix products.
# The hypotheses held at once, unless one image has more. Longer ones count as several.
_MAX_ROWS, _WORDS_PER_ROW = 1024, 16


@dataclass(frozen=True)
class Sentences:
    """The sentences to write. Without paragraphs, each image has one, whose place is 0."""

    image: np.ndarray
    place: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Sentences":
        return Sentences(self.image[rows], self.place[rows])


class DecoderEnsemble:
    """The `members` share their vocabularies. Attention maps are the first one's."""

    def __init__(self, members: Sequence[Decoder]) -> None:
        self.members, self.device = members, members[0].device
        self.vocabularies, self.config = members[0].vocabularies, members[0].config

    def batches(self, features: Features, settings: DecodeConfig, count: int) -> Iterator[Features]:
        rows = max(settings.skeleton_beam, settings.candidates, count)
        if self.config.level == "paragraph":
            rows *= settings.sentences
        size = min(_BATCH, _how_many_fit(rows, settings.skeleton_words))
        for start in range(0, len(features[0]), size):
            yield [x[start : start + size] for x in features]

    def encode(self, features: Features, settings: DecodeConfig) -> list[Memory]:
        pairs = zip(self.members, features, strict=True)
        return [member.encode(x, settings.sentences) for member, x in pairs]

    def start_skeletons(self, memories: list[Memory], sentences: Sentences) -> Start:
        states = []
        for member, memory in zip(self.members, memories, strict=True):
            state = member.start(memory, sentences.image, sentences.place)
            states.append(member.skeleton.with_cosines(state, memory.embeddings))
        first = torch.full((len(sentences.image),), START, device=self.device)
        return *ensemble_of([member.skeleton for member in self.members], states), first

    def start_attributes(self, words: list[SkeletonWords]) -> Start:
        models = [member.attributes for member in self.members]
        pairs = zip(models, words, strict=True)
        states = [model.with_cosines(model.start(x), x.embeddings) for model, x in pairs]
        first = torch.full((len(words[0].lengths),), START, device=self.device)
        return *ensemble_of(models, states), first

    def replay(
        self, memories: list[Memory], sentences: Sentences, tokens: np.ndarray
    ) -> tuple[list[np.ndarray], list[SkeletonWords]]:
        """Read finished skeletons [sentences, steps] -> each one's α, and each member's Eq. 5.

        Only the winners are read, which costs less than carrying states through the search.
        """
        maps: list[np.ndarray] = []
        words = []
        for member, memory in zip(self.members, memories, strict=True):
            trace, ends = member.read(memory, sentences.image, sentences.place, tokens)
            alpha = member.alpha(trace, ends)  # Eq. 1 or Eq. 6
            if not maps:
                lengths = self.vocabularies["skeleton"].ends_word(tokens).sum(1)
                maps = np.split(alpha.float().cpu().numpy(), lengths.cumsum()[:-1])
            if self.config.is_flat:
                break
            words.append(member.skeleton_words(trace, ends, alpha))  # Eq. 5
        return maps, words


def chunks(count: int, rows_each: int, words: int) -> list[np.ndarray]:
    """The numbers up to `count`, in runs that fit in memory."""
    size = _how_many_fit(rows_each, words)
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def _how_many_fit(rows_each: int, words: int) -> int:
    return max(int(_MAX_ROWS / rows_each / max(words / _WORDS_PER_ROW, 1)), 1)
