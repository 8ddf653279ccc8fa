"""Writing captions with one decoder or an ensemble: a skeleton pass, and an attribute pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import Diverged
from raycap.models.devices import autocast
from raycap.models.generation.beam_search import GenerationConfig, SearchOutput, beam_search, ended
from raycap.models.generation.ensemble import together
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.repeats import least_repeating, repeats
from raycap.models.skeleton_key.sentence_plan import SentencePlan
from raycap.models.skeleton_key.sequence import PackedTokens
from raycap.models.skeleton_key.vocabulary import END
from raycap.text.decompose import Decomposition

if TYPE_CHECKING:
    from raycap.models.skeleton_key.decoders import Decoder, EncoderOutput, SkeletonDecoder

_BATCH = 64
_PHRASES_AGAINST_A_REPEAT = 8

Phrase = tuple[list[str], float]  # A skeleton word's attributes, and their score.


@dataclass(frozen=True)
class SkeletonPass:
    """The skeleton pass over some images. Any number of attribute passes can follow it."""

    bare: list[Hypothesis]  # Some for each sentence.
    sentence: list[int]  # Which one each is for. Without an outline, that is its image.
    first_inputs: list[Tensor]  # For each member: Eq. 5 for every word. None for flat models.
    outline: SentencePlan | None
    count: int


@dataclass(frozen=True)
class Generator:
    """The `members` share their vocabularies and their level. Attention is the first one's."""

    members: Sequence[Decoder]

    def write(
        self, features: Sequence[np.ndarray | Tensor], settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, up to `count` captions with the best first, or `count` samples.

        `features` has an entry for each member.
        """
        passes = self.skeletons(features, settings, count)
        return [captions for done in passes for captions in self.finish(done, settings)]

    def skeletons(
        self, features: Sequence[np.ndarray | Tensor], settings: DecodeConfig, count: int = 1
    ) -> Iterator[SkeletonPass]:
        """In pieces that make large products, and logits of a bounded size."""
        for start in range(0, len(features[0]), _BATCH):
            yield self._skeletons([x[start : start + _BATCH] for x in features], settings, count)

    def finish(self, skeletons: SkeletonPass, settings: DecodeConfig) -> list[list[Hypothesis]]:
        whole = self._described(skeletons, settings) if skeletons.first_inputs else skeletons.bare
        choices: list[list[Hypothesis]] = [[] for _ in range(skeletons.sentence[-1] + 1)]
        for sentence, caption in zip(skeletons.sentence, whole, strict=True):
            choices[sentence].append(caption)
        outline, count = skeletons.outline, skeletons.count
        if settings.top_p:
            return outline.sampled(choices) if outline else choices
        return outline.best(choices, count) if outline else [best_first(x)[:count] for x in choices]

    @property
    def _device(self) -> torch.device:
        return self.members[0].device

    @torch.no_grad()
    def _skeletons(
        self, features: list[np.ndarray | Tensor], settings: DecodeConfig, count: int
    ) -> SkeletonPass:
        with autocast(self._device):
            pairs = zip(self.members, features, strict=True)
            views = [member.look(own, settings.sentences) for member, own in pairs]
            outline = self._outline(views, settings, count)
            image = outline.image if outline else torch.arange(len(features[0])).to(self._device)
            place = outline.place if outline else torch.zeros_like(image)
            found = self._search(views, image, place, outline, settings, count)
            if not found.scores[:, 0].isfinite().all():
                raise Diverged(
                    "The model's scores are not finite (NaN): its training diverged. "
                    "Train again with a lower learning_rate."
                )
            rows, _ = filled = found.scores.isfinite().nonzero(as_tuple=True)
            alpha, first_inputs = self._replay(views, image[rows], place[rows], found.words[filled])
        vocabulary = self.members[0].vocabularies["skeleton"]
        skeletons = list(map(vocabulary.decode, found.words[filled].tolist()))
        maps = np.split(alpha.float().cpu().numpy(), np.cumsum(list(map(len, skeletons)))[:-1])
        scored = zip(skeletons, found.scores[filled].tolist(), maps, strict=True)
        bare = [Hypothesis(Decomposition(x, [[] for _ in x]), *rest) for x, *rest in scored]  # type: ignore[arg-type]
        return SkeletonPass(bare, rows.tolist(), first_inputs, outline, count)

    def _outline(
        self, views: list[EncoderOutput], settings: DecodeConfig, count: int
    ) -> SentencePlan | None:
        if not (topics := [view.topics for view in views if view.topics]):
            return None
        if not settings.top_p:
            return SentencePlan.of(
                topics, torch.tensor(settings.stop_threshold, device=self._device)
            )
        # At a stop_threshold of 0.5 this stops with the model's own probability.
        images, steps = topics[0].stop.shape
        noise = torch.rand(images, count, steps, device=self._device).logit(1e-7)
        bias = torch.tensor(settings.stop_threshold).logit().item()
        return SentencePlan.of(topics, (settings.temperature * noise + bias).sigmoid())

    def _search(
        self,
        views: list[EncoderOutput],
        image: Tensor,
        place: Tensor,
        outline: SentencePlan | None,
        settings: DecodeConfig,
        count: int,
    ) -> SearchOutput:
        rules = GenerationConfig(
            settings.skeleton_gamma, settings.skeleton_words, 1, settings.no_repeat
        )
        described = "attributes" in self.members[0].vocabularies
        keep = max(count, settings.candidates if described else 1)

        def search(rows: Tensor | slice, barred: Tensor | None = None) -> SearchOutput:
            pairs = zip(self.members, views, strict=True)
            conditions = [
                member.condition(view, image[rows], place[rows]) for member, view in pairs
            ]
            start = together([member.skeleton for member in self.members], conditions)
            if settings.top_p:
                return sample(
                    *start, count, rules, NucleusSampler(settings.top_p, settings.temperature)
                )
            return beam_search(*start, max(settings.skeleton_beam, keep), rules, keep, barred)

        return outline.distinct(search) if outline and not settings.top_p else search(slice(None))

    def _replay(
        self, views: list[EncoderOutput], image: Tensor, place: Tensor, words: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """α and Eq. 5 in reading order. This costs less than carrying them through the search."""
        packing = PackedTokens.of(ended(words))
        tokens = packing.row.argsort(stable=True)
        tokens = tokens[packing.targets[tokens] != END]
        alphas, first_inputs = [], []
        for member, view in zip(self.members, views, strict=True):
            trace = member.follow(view, image, place, packing)
            alphas.append(member.alpha(trace, tokens))
            if "attributes" not in member.vocabularies:
                break
            eq_5 = cast("SkeletonDecoder", member).first_inputs(view, trace, tokens, alphas[-1])
            first_inputs.append(eq_5)
        return alphas[0], first_inputs

    def _described(self, skeletons: SkeletonPass, settings: DecodeConfig) -> list[Hypothesis]:
        bare, size = skeletons.bare, settings.no_repeat
        ends = np.cumsum([len(one.parts.skeleton) for one in bare]).tolist()
        spans = list(map(range, [0, *ends], ends))
        best = [first for first, *_ in self._phrases(skeletons.first_inputs, settings, 1)]
        whole = [_merged(x, [best[n] for n in span]) for x, span in zip(bare, spans, strict=True)]
        # Each word's attributes are written apart, so only the merged caption shows a repeat.
        if again := [n for n, one in enumerate(whole) if size and repeats(one.parts.words(), size)]:
            inputs = [x[[word for n in again for word in spans[n]]] for x in skeletons.first_inputs]
            more = iter(self._phrases(inputs, settings, _PHRASES_AGAINST_A_REPEAT))
            for n in again:
                choices = [[best[word], *next(more)] for word in spans[n]]
                whole[n] = _merged(bare[n], least_repeating(bare[n].parts.skeleton, choices, size))
        return whole

    @torch.no_grad()
    def _phrases(
        self, first_inputs: list[Tensor], settings: DecodeConfig, count: int
    ) -> list[list[Phrase]]:
        members = cast("Sequence[SkeletonDecoder]", self.members)
        start = together([member.attributes for member in members], first_inputs)
        rules = GenerationConfig(
            settings.attribute_gamma, settings.attribute_words, 0, settings.no_repeat
        )
        with autocast(self._device):
            if settings.top_p:
                found = sample(
                    *start, count, rules, NucleusSampler(settings.top_p, settings.temperature)
                )
            else:
                found = beam_search(*start, max(settings.attribute_beam, count), rules, count)
        words_of = members[0].vocabularies["attributes"].decode
        return [
            [(words_of(ids), score) for ids, score in zip(*row, strict=True) if score != -np.inf]
            for row in zip(found.words.tolist(), found.scores.tolist(), strict=True)
        ]


def _merged(bare: Hypothesis, phrases: list[Phrase]) -> Hypothesis:
    parts = Decomposition(bare.parts.skeleton, [words for words, _ in phrases])
    return replace(bare, parts=parts, score=bare.score + sum(score for _, score in phrases))
