"""The second pass of generation: attributes for skeletons that are already written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.devices import autocast
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import ensemble_of
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.attr_lstm import WordByWord
from raycap.models.skeleton_key.context_lstm import ContextLSTM
from raycap.models.skeleton_key.context_search import search_attributes
from raycap.models.skeleton_key.decoders import SkeletonDecoder
from raycap.models.skeleton_key.memory import how_many_fit, numbers_per_row
from raycap.models.skeleton_key.repeats import least_repeating, repeats
from raycap.models.skeleton_key.sentence_plan import SentencePlan
from raycap.models.skeleton_key.vocabulary import START
from raycap.models.skeleton_key.word_rules import WordRules
from raycap.text.decompose import Decomposition

_ALTERNATIVE_PHRASES = 8  # Tried for each word of a caption that repeats itself.

Phrase = tuple[list[str], float]  # A skeleton word's attributes, and their score.


@dataclass(frozen=True)
class SkeletonPass:
    """The skeleton pass over some images. Any number of attribute passes can follow it."""

    hypotheses: list[Hypothesis]  # Without attributes. Some for each sentence.
    sentence: list[int]  # Which one each is for. Without a plan, that is its image.
    first_inputs: list[Tensor]  # For each member: Eq. 5 for every word. None for flat models.
    values: list[Tensor]  # For each member, if its attribute decoder attends to them.
    image: Tensor  # Of each hypothesis.
    plan: SentencePlan | None
    count: int


class AttributePass:
    def __init__(self, members: Sequence[SkeletonDecoder], settings: DecodeConfig) -> None:
        self.members, self.settings = members, settings
        vocabulary, gamma = members[0].vocabularies["attributes"], settings.attribute_gamma
        limits = settings.attribute_words, settings.repeat_penalty
        self.rules = WordRules(vocabulary, gamma, *limits, members[0].device)

    def describe(self, skeletons: SkeletonPass) -> list[Hypothesis]:
        return self._in_context(skeletons) if skeletons.values else self._apart(skeletons)

    def through_sentences(
        self,
        first_inputs: list[Tensor],
        skeletons: list[list[str]],
        values: list[Tensor],
        image: Tensor,
    ) -> tuple[Any, Any]:
        """A sequence model whose END moves it to the next skeleton word, and its first state."""
        models: list[Any] = [member.attributes for member in self.members]
        lengths = torch.tensor(list(map(len, skeletons)), device=self.rules.device)
        if not isinstance(models[0], ContextLSTM):
            models = list(map(WordByWord, models, first_inputs))
            return ensemble_of(models, [model.begin(lengths) for model in models])
        inputs = zip(models, first_inputs, values, strict=True)
        states = [m.begin(m.context(x, lengths, v), lengths, image) for m, x, v in inputs]
        return ensemble_of(models, states)

    @torch.no_grad()
    def _in_context(self, skeletons: SkeletonPass) -> list[Hypothesis]:
        rules, whole, first_word = self.rules, list[Hypothesis](), 0
        longest = self.settings.skeleton_words * (2 * self.settings.attribute_words + 1)
        size = how_many_fit(
            self.settings.attribute_beam * numbers_per_row(self.members, "attributes", longest)
        )
        for start in range(0, len(skeletons.hypotheses), size):
            rows = slice(start, start + size)
            bare, image = skeletons.hypotheses[rows], skeletons.image[rows]
            heads = [one.parts.skeleton for one in bare]
            words = slice(first_word, first_word := first_word + sum(map(len, heads)))
            with autocast(self.rules.device):
                inputs = [x[words] for x in skeletons.first_inputs]
                model = self.through_sentences(inputs, heads, skeletons.values, image)
                found = search_attributes(*model, heads, rules, self.settings)
            whole += [
                replace(one, parts=Decomposition(own, phrases), score=one.score + score)
                for one, own, (phrases, score) in zip(bare, heads, found, strict=True)
            ]
        return whole

    def _apart(self, skeletons: SkeletonPass) -> list[Hypothesis]:
        bare, size = skeletons.hypotheses, self.settings.no_repeat
        ends = np.cumsum([len(one.parts.skeleton) for one in bare]).tolist()
        spans = list(map(range, [0, *ends], ends))
        best = [first for first, *_ in self._phrases(skeletons.first_inputs, 1)]
        whole = [_merged(x, [best[n] for n in span]) for x, span in zip(bare, spans, strict=True)]
        # Each word's attributes are written apart, so only the merged caption shows a repeat.
        if again := [n for n, one in enumerate(whole) if size and repeats(one.parts.words(), size)]:
            inputs = [x[[word for n in again for word in spans[n]]] for x in skeletons.first_inputs]
            more = self._phrases(inputs, _ALTERNATIVE_PHRASES)
            for n in again:
                choices = [[best[word], *next(more)] for word in spans[n]]
                whole[n] = _merged(bare[n], least_repeating(bare[n].parts.skeleton, choices, size))
        return whole

    def _phrases(self, first_inputs: list[Tensor], count: int) -> Iterator[list[Phrase]]:
        """For each skeleton word, up to `count`."""
        rows = count if self.settings.top_p else max(self.settings.attribute_beam, count)
        size = how_many_fit(
            rows * numbers_per_row(self.members, "attributes", self.settings.attribute_words)
        )
        for chunk in zip(*(x.split(size) for x in first_inputs), strict=True):
            yield from self._search_phrases(chunk, count)

    @torch.no_grad()
    def _search_phrases(self, first_inputs: Sequence[Tensor], count: int) -> list[list[Phrase]]:
        models = [member.attributes for member in self.members]
        first = torch.full((len(first_inputs[0]),), START, device=self.rules.device)
        config = self.rules.generation_config(0, self.settings.no_repeat)
        with autocast(self.rules.device):
            states = [model.start(x) for model, x in zip(models, first_inputs, strict=True)]
            start = (*ensemble_of(models, states), first)
            if sampler := NucleusSampler.of(self.settings):
                found = sample(*start, count, config, sampler)
            else:
                found = beam_search(*start, max(self.settings.attribute_beam, count), config, count)
        words_of = self.rules.vocabulary.decode
        return [
            [(words_of(ids), score) for ids, score in zip(*row, strict=True) if score != -np.inf]
            for row in zip(found.sequences.tolist(), found.scores.tolist(), strict=True)
        ]


def _merged(bare: Hypothesis, phrases: list[Phrase]) -> Hypothesis:
    parts = Decomposition(bare.parts.skeleton, [words for words, _ in phrases])
    return replace(bare, parts=parts, score=bare.score + sum(score for _, score in phrases))
