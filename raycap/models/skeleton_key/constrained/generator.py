"""Constrained captions by one decoder or an ensemble, an image at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from raycap.models.devices import autocast
from raycap.models.generation.constraints import Constraints, Ranked, enforce
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.constrained.paragraph import best_paragraphs
from raycap.models.skeleton_key.constrained.sentence import Sentence, SentenceSearch
from raycap.models.skeleton_key.constrained.writer import Writer
from raycap.models.skeleton_key.decoders import EncoderOutput
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.sentence_plan import SentencePlan


class ConstrainedGenerator:
    def __init__(
        self,
        generator: Generator,
        features: Sequence[np.ndarray | Tensor],
        constraints: Constraints,
        styled: Callable[[Hypothesis], Hypothesis],
    ) -> None:
        self.generator, self.features, self.constraints = generator, features, constraints
        vocabularies = generator.members[0].vocabularies.values()
        self._styled, self._english = styled, any("the" in x.words for x in vocabularies)
        self._writer = Writer(constraints, styled, self._english)
        self._search_for = cache(self._new_search)

    def generate(self, count: int) -> list[list[Hypothesis]]:
        """A label goes before the ordinary captions, as the decoder would not read it anyway."""
        is_label = self.constraints.prefix and not self._writer.start
        write = self._writer.write if is_label else self._styled
        found = self.generator.generate(self.features, self.constraints.settings, count)
        return enforce(self.constraints, [list(map(write, x)) for x in found], self._search, count)

    @torch.no_grad()
    def _search(self, image: int, count: int) -> list[Ranked]:
        generator, settings = self.generator, self.constraints.settings
        with autocast(device := generator.members[0].device):
            pairs = zip(generator.members, self.features, strict=True)
            encodings = [x.encode(own[image : image + 1], settings.sentences) for x, own in pairs]
            if plan := generator.plan_sentences(encodings, settings, 1):
                found = best_paragraphs(self._choices(encodings, plan, count), self._writer, count)
            else:
                sentence = Sentence(encodings, torch.zeros(1, dtype=torch.long, device=device))
                found = self._search_for(True, settings.require).search(sentence, count)
        return [(self._writer.write(caption), rank) for caption, rank in found]

    def _choices(
        self, encodings: list[EncoderOutput], plan: SentencePlan, count: int
    ) -> list[list[Ranked]]:
        """Any sentence may hold any one required phrase, and the first may hold them all."""
        required, choices = tuple(self.constraints.required), []
        for place, alpha in enumerate(plan.attention):
            sentence = Sentence(encodings, plan.place[place : place + 1])
            shares = dict.fromkeys([(), *((x,) for x in required), *[required] * (not place)])
            found = [
                y for x in shares for y in self._search_for(not place, x).search(sentence, count)
            ]
            choices.append(
                [(replace(x, attention=np.vstack([x.attention, alpha])), rank) for x, rank in found]
            )
        return choices

    def _new_search(self, is_first: bool, require: tuple[str, ...]) -> SentenceSearch:
        settings = self.constraints.settings.updated(
            require=require, prefix=None if is_first else ""
        )
        return SentenceSearch(
            self.generator, Writer(Constraints(settings), self._styled, self._english)
        )
