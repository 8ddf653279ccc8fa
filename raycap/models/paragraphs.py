"""Paragraph decoders: the H-LSTM, with the flat or the skeleton decoder as its word level.

All sentences of a batch train and decode together, as if each were a caption of its image.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.config import DecodeConfig
from raycap.data.batches import Batch
from raycap.models.decoders import (
    Decoded,
    Decoder,
    Draft,
    FlatDecoder,
    Losses,
    Outline,
    SkeletonDecoder,
    Skeletons,
)
from raycap.models.search import Found, beam_search
from raycap.models.sequence import Trace
from raycap.models.topics import Sentences, Topics, WordLSTM
from raycap.text.decompose import Decomposition
from raycap.text.vocabulary import PAD

# In place of a repeat, a sentence must be a tenth as likely. Less likely ones are mostly false.
_SECOND_CHOICE_MARGIN = math.log(10)


class ParagraphDecoder(Decoder):
    """What a word-level decoder needs besides, to write paragraphs."""

    skeleton: WordLSTM

    def terms(self, parts: Collection[str]) -> list[str]:
        return ["topics"] * ("skeleton" in parts) + super().terms(parts)

    def decode_attributes(self, skeletons: Skeletons, settings: DecodeConfig) -> list[Decoded]:
        outline, sentences = skeletons.outline, super().decode_attributes(skeletons, settings)
        assert outline
        rows = zip(outline.image, sentences, outline.attention, strict=True)
        groups = itertools.groupby(rows, key=lambda row: row[0])
        return [_paragraph([row[1:] for row in group]) for _, group in groups]

    def _new_skeleton(self, words: int) -> WordLSTM:
        return WordLSTM(words, self.shape, self.config)

    def _teacher_forced(self, features: Tensor, batch: Batch) -> tuple[Trace, Losses]:
        image, place = self._tensor(batch.image), self._tensor(batch.sentence)
        memory = self.skeleton.remember(features)
        topics = self.skeleton.topics(memory.values, int(batch.sentence.max()) + 2)
        targets = self._tensor(batch.skeleton)
        trace = self.skeleton.unroll(memory, image, targets, topics.vectors[image, place])
        # Eq. 9: g_t is 1 for each sentence, and 0 after a paragraph's last.
        last = self._tensor(np.flatnonzero(np.append(batch.sentence[1:], 0) == 0))
        right = torch.cat([-topics.stop[image, place], topics.stop[image[last], place[last] + 1]])
        return trace, {"topics": (-F.logsigmoid(right).sum(), len(right))}

    def _draft(self, features: Tensor, settings: DecodeConfig) -> Draft:
        memory = self.skeleton.remember(features)
        topics = self.skeleton.topics(memory.values, settings.sentences)
        image, place = _wanted(topics, settings.stop_threshold)
        model = Sentences(self.skeleton, memory, image, topics.vectors[image, place])
        found = _distinct_sentences(model, place, settings)
        trace = self.skeleton.unroll(memory, image, found.ended(), model.topic)
        attention = topics.alpha[image, place].float().cpu().numpy()
        return Draft(found, trace, Outline(image.tolist(), attention))


class FlatParagraphDecoder(ParagraphDecoder, FlatDecoder):
    """The paper's H-LSTM."""


class SkeletonParagraphDecoder(ParagraphDecoder, SkeletonDecoder):
    """Three dials: the number of sentences, the objects in each, and their detail."""


def _wanted(topics: Topics, threshold: float) -> tuple[Tensor, Tensor]:
    """The image and place of each sentence, in reading order. Every image gets a first one."""
    stops = topics.stop.float().sigmoid() > threshold
    stops[:, 0] = False
    image, place = (stops.cumsum(1) == 0).nonzero(as_tuple=True)
    return image, place


def _distinct_sentences(model: Sentences, place: Tensor, settings: DecodeConfig) -> Found:
    """Search for all at once. Any that repeats an earlier one searches again, barred from it."""
    search = (settings.skeleton_beam, settings.skeleton_gamma, settings.skeleton_words, 1)
    image, most = model.image, settings.sentences
    found = beam_search(model, torch.arange(len(image), device=image.device), *search)
    written = found.words.new_full((len(model.memory.values), most, settings.skeleton_words), PAD)
    earlier = torch.arange(most, device=image.device) < place[:, None]
    open_to_change = torch.ones_like(image, dtype=torch.bool)
    # Each round settles at least the first repeat of every paragraph.
    for _ in range(most - 1):
        written[image, place] = found.words
        repeats = ((written[image] == found.words[:, None]).all(-1) & earlier).any(1)
        if not len(rows := (repeats & open_to_change).nonzero().squeeze(1)):
            break
        again = beam_search(model, rows, *search, barred=written[image[rows]])
        likely = again.scores > found.scores[rows] - _SECOND_CHOICE_MARGIN
        found.words[rows[likely]] = again.words[likely]
        found.scores[rows[likely]] = again.scores[likely]
        open_to_change[rows[~likely]] = False
    return found


def _paragraph(sentences: list[tuple[Decoded, np.ndarray]]) -> Decoded:
    """A full stop is a skeleton word, whose attention is the topic LSTM's for its sentence."""
    # Repeats for which the search had no second choice are dropped here.
    kept: dict[str, Decoded] = {}
    for sentence, topic_alpha in sentences:
        with_stop = replace(sentence, attention=np.vstack([sentence.attention, topic_alpha]))
        kept.setdefault(sentence.parts.text(), with_stop)
    return Decoded(
        Decomposition.paragraph(sentence.parts for sentence in kept.values()),
        sum(sentence.score for sentence in kept.values()),
        np.concatenate([sentence.attention for sentence in kept.values()]),
    )
