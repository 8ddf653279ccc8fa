"""Generating captions with one decoder or an ensemble: a skeleton pass, and an attribute pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import Diverged
from raycap.models.devices import autocast
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.ensemble import ensemble_of
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import SearchOutput
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.decoders import Decoder, EncoderOutput, SkeletonDecoder
from raycap.models.skeleton_key.repeats import least_repeating, repeats
from raycap.models.skeleton_key.sentence_plan import SentencePlan
from raycap.models.skeleton_key.sequence import PackedTokens, with_end_tokens
from raycap.models.skeleton_key.vocabulary import END, SPECIAL_TOKENS, START
from raycap.text.decompose import Decomposition

_BATCH = 64
_ALTERNATIVE_PHRASES = 8  # Tried for each word of a caption that repeats itself.

Phrase = tuple[list[str], float]  # A skeleton word's attributes, and their score.


@dataclass(frozen=True)
class SkeletonPass:
    """The skeleton pass over some images. Any number of attribute passes can follow it."""

    hypotheses: list[Hypothesis]  # Without attributes. Some for each sentence.
    sentence: list[int]  # Which one each is for. Without a plan, that is its image.
    first_inputs: list[Tensor]  # For each member: Eq. 5 for every word. None for flat models.
    plan: SentencePlan | None
    count: int


@dataclass(frozen=True)
class Generator:
    """The `members` share their vocabularies and their level. Attention is the first one's."""

    members: Sequence[Decoder]

    def generate(
        self, features: Sequence[np.ndarray | Tensor], settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, up to `count` captions with the best first, or `count` samples.

        `features` has an entry for each member.
        """
        passes = self.generate_skeletons(features, settings, count)
        return [captions for done in passes for captions in self.add_attributes(done, settings)]

    def generate_skeletons(
        self, features: Sequence[np.ndarray | Tensor], settings: DecodeConfig, count: int = 1
    ) -> Iterator[SkeletonPass]:
        """In batches: large enough for fast matrix products, and with bounded logits."""
        for start in range(0, len(features[0]), _BATCH):
            batch = [x[start : start + _BATCH] for x in features]
            yield self._skeleton_pass(batch, settings, count)

    def add_attributes(
        self, skeletons: SkeletonPass, settings: DecodeConfig
    ) -> list[list[Hypothesis]]:
        whole = skeletons.hypotheses
        if skeletons.first_inputs:
            whole = self._with_attributes(skeletons, settings)
        choices: list[list[Hypothesis]] = [[] for _ in range(skeletons.sentence[-1] + 1)]
        for sentence, caption in zip(skeletons.sentence, whole, strict=True):
            choices[sentence].append(caption)
        plan, count = skeletons.plan, skeletons.count
        if settings.top_p:
            return plan.sampled(choices) if plan else choices
        return plan.best(choices, count) if plan else [best_first(x)[:count] for x in choices]

    @property
    def _device(self) -> torch.device:
        return self.members[0].device

    @torch.no_grad()
    def _skeleton_pass(
        self, features: list[np.ndarray | Tensor], settings: DecodeConfig, count: int
    ) -> SkeletonPass:
        with autocast(self._device):
            pairs = zip(self.members, features, strict=True)
            encodings = [member.encode(own, settings.sentences) for member, own in pairs]
            plan = self._plan_sentences(encodings, settings, count)
            image = plan.image if plan else torch.arange(len(features[0])).to(self._device)
            place = plan.place if plan else torch.zeros_like(image)
            found = self._search(encodings, image, place, plan, settings, count)
            if not found.scores[:, 0].isfinite().all():
                raise Diverged(
                    "The model's scores are not finite (NaN): its training diverged. "
                    "Train again with a lower learning_rate."
                )
            rows, _ = filled = found.scores.isfinite().nonzero(as_tuple=True)
            words = found.sequences[filled]
            alpha, first_inputs = self._replay(encodings, image[rows], place[rows], words)
        vocabulary = self.members[0].vocabularies["skeleton"]
        skeletons = list(map(vocabulary.decode, words.tolist()))
        maps = np.split(alpha.float().cpu().numpy(), np.cumsum(list(map(len, skeletons)))[:-1])
        scored = zip(skeletons, found.scores[filled].tolist(), maps, strict=True)
        bare = [Hypothesis(Decomposition.flat(x), score, alpha) for x, score, alpha in scored]
        return SkeletonPass(bare, rows.tolist(), first_inputs, plan, count)

    def _plan_sentences(
        self, encodings: list[EncoderOutput], settings: DecodeConfig, count: int
    ) -> SentencePlan | None:
        if not (topics := [encoded.topics for encoded in encodings if encoded.topics]):
            return None
        if not settings.top_p:
            threshold = torch.tensor(settings.stop_threshold, device=self._device)
            return SentencePlan.of(topics, threshold)
        # At a stop_threshold of 0.5 this stops with the model's own probability.
        images, steps = topics[0].stop.shape
        noise = torch.rand(images, count, steps, device=self._device).logit(1e-7)
        bias = torch.tensor(settings.stop_threshold).logit().item()
        return SentencePlan.of(topics, (settings.temperature * noise + bias).sigmoid())

    def _search(
        self,
        encodings: list[EncoderOutput],
        image: Tensor,
        place: Tensor,
        plan: SentencePlan | None,
        settings: DecodeConfig,
        count: int,
    ) -> SearchOutput:
        limits = settings.skeleton_gamma, settings.skeleton_words, 1, settings.no_repeat
        config = GenerationConfig(SPECIAL_TOKENS, *limits)
        has_attributes = "attributes" in self.members[0].vocabularies
        keep = max(count, settings.candidates if has_attributes else 1)

        def search(rows: Tensor | slice, excluded: Tensor | None = None) -> SearchOutput:
            pairs = zip(self.members, encodings, strict=True)
            states = [member.start(own, image[rows], place[rows]) for member, own in pairs]
            start = ensemble_of([member.skeleton for member in self.members], states)
            first = torch.full_like(image[rows], START)
            if settings.top_p:
                return sample(*start, first, count, config, _sampler(settings))
            beam = max(settings.skeleton_beam, keep)
            return beam_search(*start, first, beam, config, keep, excluded)

        return plan.distinct(search) if plan and not settings.top_p else search(slice(None))

    def _replay(
        self, encodings: list[EncoderOutput], image: Tensor, place: Tensor, words: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """α and Eq. 5 in reading order. This costs less than carrying them through the search."""
        packed = PackedTokens.of(with_end_tokens(words))
        tokens = packed.row.argsort(stable=True)
        tokens = tokens[packed.targets[tokens] != END]
        alphas, first_inputs = [], []
        for member, encoded in zip(self.members, encodings, strict=True):
            output = member.teacher_force(encoded, image, place, packed)
            alphas.append(member.alpha(output, tokens))
            if "attributes" not in member.vocabularies:
                break
            eq_5 = cast("SkeletonDecoder", member).first_inputs(encoded, output, tokens, alphas[-1])
            first_inputs.append(eq_5)
        return alphas[0], first_inputs

    def _with_attributes(self, skeletons: SkeletonPass, settings: DecodeConfig) -> list[Hypothesis]:
        bare, size = skeletons.hypotheses, settings.no_repeat
        ends = np.cumsum([len(one.parts.skeleton) for one in bare]).tolist()
        spans = list(map(range, [0, *ends], ends))
        best = [first for first, *_ in self._phrases(skeletons.first_inputs, settings, 1)]
        whole = [_merged(x, [best[n] for n in span]) for x, span in zip(bare, spans, strict=True)]
        # Each word's attributes are written apart, so only the merged caption shows a repeat.
        if again := [n for n, one in enumerate(whole) if size and repeats(one.parts.words(), size)]:
            inputs = [x[[word for n in again for word in spans[n]]] for x in skeletons.first_inputs]
            more = iter(self._phrases(inputs, settings, _ALTERNATIVE_PHRASES))
            for n in again:
                choices = [[best[word], *next(more)] for word in spans[n]]
                whole[n] = _merged(bare[n], least_repeating(bare[n].parts.skeleton, choices, size))
        return whole

    @torch.no_grad()
    def _phrases(
        self, first_inputs: list[Tensor], settings: DecodeConfig, count: int
    ) -> list[list[Phrase]]:
        members = cast("Sequence[SkeletonDecoder]", self.members)
        models = [member.attributes for member in members]
        first = torch.full((len(first_inputs[0]),), START, device=self._device)
        limits = settings.attribute_gamma, settings.attribute_words, 0, settings.no_repeat
        config = GenerationConfig(SPECIAL_TOKENS, *limits)
        with autocast(self._device):
            states = [model.start(x) for model, x in zip(models, first_inputs, strict=True)]
            start = (*ensemble_of(models, states), first)
            if settings.top_p:
                found = sample(*start, count, config, _sampler(settings))
            else:
                found = beam_search(*start, max(settings.attribute_beam, count), config, count)
        words_of = members[0].vocabularies["attributes"].decode
        return [
            [(words_of(ids), score) for ids, score in zip(*row, strict=True) if score != -np.inf]
            for row in zip(found.sequences.tolist(), found.scores.tolist(), strict=True)
        ]


def _sampler(settings: DecodeConfig) -> NucleusSampler:
    return NucleusSampler(settings.top_p, settings.temperature)


def _merged(bare: Hypothesis, phrases: list[Phrase]) -> Hypothesis:
    parts = Decomposition(bare.parts.skeleton, [words for words, _ in phrases])
    return replace(bare, parts=parts, score=bare.score + sum(score for _, score in phrases))
