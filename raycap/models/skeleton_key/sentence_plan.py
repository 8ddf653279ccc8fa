"""Writing paragraphs: how many sentences each gets, keeping them distinct, and joining them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from raycap.models.generation.config import PAD
from raycap.models.generation.search import SearchOutput
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.topic_lstm import Topics
from raycap.text.decompose import Decomposition

# In place of a repeat, a sentence must be a tenth as likely. Less likely ones are mostly false.
_SECOND_CHOICE_MARGIN = math.log(10)


@dataclass(frozen=True)
class SentencePlan:
    """The sentences to write, in reading order."""

    image: Tensor  # [sentences]
    place: Tensor  # [sentences]
    attention: np.ndarray  # [sentences, L] The topic LSTM's α.
    lengths: list[list[int]]  # For each image: the sentences of its paragraph, or of each sample.

    @classmethod
    def of(cls, topics: Sequence[Topics], threshold: Tensor) -> Self:
        """A paragraph ends where P(stop) passes its `threshold` [images, paragraphs, steps]."""
        stop = torch.stack([one.stop.float().sigmoid() for one in topics]).mean(0)
        stops = stop[:, None] > threshold
        stops[:, :, 0] = False
        written = stops.cumsum(2) == 0
        image, place = written.any(1).nonzero(as_tuple=True)
        attention = topics[0].alpha[image, place].float().cpu().numpy()
        return cls(image, place, attention, written.sum(2).tolist())

    def distinct(self, search: Callable[[Tensor, Tensor | None], SearchOutput]) -> SearchOutput:
        """Search for all at once. One that repeats an earlier one searches again, without it."""
        image, place, most = self.image, self.place, max(map(max, self.lengths))
        found = search(torch.arange(len(image), device=image.device), None)
        best = found.sequences[:, 0]
        written = best.new_full((len(self.lengths), most, best.shape[1]), PAD)
        earlier = torch.arange(most, device=image.device) < place[:, None]
        open_to_change = torch.ones_like(image, dtype=torch.bool)
        # Each round settles at least the first repeat of every paragraph.
        for _ in range(most - 1):
            written[image, place] = best
            repeats = ((written[image] == best[:, None]).all(-1) & earlier).any(1)
            if not len(rows := (repeats & open_to_change).nonzero().squeeze(1)):
                break
            again = search(rows, written[image[rows]])
            likely = again.scores[:, 0] > found.scores[rows, 0] - _SECOND_CHOICE_MARGIN
            found.sequences[rows[likely]] = again.sequences[likely]
            found.scores[rows[likely]] = again.scores[likely]
            open_to_change[rows[~likely]] = False
        return found

    def best(self, choices: list[list[Hypothesis]], count: int) -> list[list[Hypothesis]]:
        """Each image's best paragraphs, from some choices for each of its sentences."""
        return [_best_paragraphs(sentences, count) for sentences in self._by_image(choices)]

    def sampled(self, samples: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
        """Paragraph n is of the nth sample of each sentence. Repeats stay, as they were drawn."""
        return [
            [joined([drawn[n] for drawn in sentences[:size]]) for n, size in enumerate(lengths)]
            for sentences, lengths in zip(self._by_image(samples), self.lengths, strict=True)
        ]

    def _by_image(self, choices: list[list[Hypothesis]]) -> list[list[list[Hypothesis]]]:
        """A full stop is a skeleton word, whose attention is the topic LSTM's for its sentence."""
        images: list[list[list[Hypothesis]]] = [[] for _ in self.lengths]
        for image, some, alpha in zip(self.image.tolist(), choices, self.attention, strict=True):
            images[image].append(
                [replace(x, attention=np.vstack([x.attention, alpha])) for x in some]
            )
        return images


def _best_paragraphs(sentences: list[list[Hypothesis]], count: int) -> list[Hypothesis]:
    drafts: list[list[Hypothesis]] = [[]]
    for choices in sentences:
        longer = []
        for draft in drafts:
            said = {sentence.parts.text() for sentence in draft}
            # A sentence that has no choice but to repeat is dropped.
            longer += [[*draft, x] for x in choices if x.parts.text() not in said] or [draft]
        drafts = sorted(longer, key=lambda draft: -sum(x.score for x in draft))[:count]
    return best_first(list(map(joined, drafts)))


def joined(sentences: list[Hypothesis]) -> Hypothesis:
    return Hypothesis(
        Decomposition.paragraph(sentence.parts for sentence in sentences),
        sum(sentence.score for sentence in sentences),
        np.concatenate([sentence.attention for sentence in sentences]),
    )
