"""Generating captions with one decoder or an ensemble: a skeleton pass, and an attribute pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import Diverged
from raycap.models.devices import autocast
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import SearchOutput, ensemble_of
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.attribute_pass import AttributePass, SkeletonPass
from raycap.models.skeleton_key.decoders import Decoder, EncoderOutput, SkeletonDecoder
from raycap.models.skeleton_key.memory import how_many_fit, numbers_per_row
from raycap.models.skeleton_key.sentence_plan import SentencePlan
from raycap.models.skeleton_key.sequence import PackedTokens, with_end_tokens
from raycap.models.skeleton_key.vocabulary import START
from raycap.models.skeleton_key.word_rules import WordRules, ends_word
from raycap.text.decompose import Decomposition

_BATCH = 64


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
        size = min(_BATCH, how_many_fit(self._numbers_per_image(settings, count)))
        for start in range(0, len(features[0]), size):
            batch = [x[start : start + size] for x in features]
            yield self._skeleton_pass(batch, settings, count)

    def add_attributes(
        self, skeletons: SkeletonPass, settings: DecodeConfig
    ) -> list[list[Hypothesis]]:
        whole = skeletons.hypotheses
        if skeletons.first_inputs:
            members = cast("Sequence[SkeletonDecoder]", self.members)
            whole = AttributePass(members, settings).describe(skeletons)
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

    def _widths(self, settings: DecodeConfig, count: int) -> tuple[int, int]:
        """For each sentence: the skeletons to keep, and the rows of its search."""
        if settings.top_p:
            return count, count
        has_attributes = "attributes" in self.members[0].vocabularies
        keep = max(count, settings.candidates if has_attributes else 1)
        return keep, max(settings.skeleton_beam, keep)

    def _numbers_per_image(self, settings: DecodeConfig, count: int) -> int:
        """Its search, and for each word that it may keep, Eq. 5 and α."""
        keep, rows = self._widths(settings, count)
        words, first = settings.skeleton_words, self.members[0]
        kept = first.shape[0] + sum(member.config.embedding for member in self.members)
        sentence = rows * numbers_per_row(self.members, "skeleton", words) + keep * words * kept
        return sentence * (settings.sentences if first.config.level == "paragraph" else 1)

    @torch.no_grad()
    def _skeleton_pass(
        self, features: list[np.ndarray | Tensor], settings: DecodeConfig, count: int
    ) -> SkeletonPass:
        with autocast(self._device):
            pairs = zip(self.members, features, strict=True)
            encodings = [member.encode(own, settings.sentences) for member, own in pairs]
            plan = self.plan_sentences(encodings, settings, count)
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
            alpha, first_inputs = self.replay(encodings, image[rows], place[rows], words)
        vocabulary = self.members[0].vocabularies["skeleton"]
        skeletons = list(map(vocabulary.decode, words.tolist()))
        maps = np.split(alpha.float().cpu().numpy(), np.cumsum(list(map(len, skeletons)))[:-1])
        scored = zip(skeletons, found.scores[filled].tolist(), maps, strict=True)
        bare = [Hypothesis(Decomposition.flat(x), score, alpha) for x, score, alpha in scored]
        in_context = first_inputs and self.members[0].config.attribute_context
        values = [encoded.values for encoded in encodings] if in_context else []
        return SkeletonPass(bare, rows.tolist(), first_inputs, values, image[rows], plan, count)

    def plan_sentences(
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
        vocabulary, gamma = self.members[0].vocabularies["skeleton"], settings.skeleton_gamma
        limits = settings.skeleton_words, settings.repeat_penalty
        rules = WordRules(vocabulary, gamma, *limits, self._device)
        config = rules.generation_config(1, settings.no_repeat)
        keep, beam = self._widths(settings, count)

        def search(rows: Tensor | slice, excluded: Tensor | None = None) -> SearchOutput:
            pairs = zip(self.members, encodings, strict=True)
            states = [member.start(own, image[rows], place[rows]) for member, own in pairs]
            start = ensemble_of([member.skeleton for member in self.members], states)
            first = torch.full_like(image[rows], START)
            if sampler := NucleusSampler.of(settings):
                return sample(*start, first, count, config, sampler)
            return beam_search(*start, first, beam, config, keep, excluded)

        def in_chunks(rows: Tensor, excluded: Tensor | None = None) -> SearchOutput:
            """Even one image's sentences may be too many."""
            size = how_many_fit(beam * numbers_per_row(self.members, "skeleton", config.max_length))
            chunks = (slice(start, start + size) for start in range(0, len(rows), size))
            found = [search(rows[x], None if excluded is None else excluded[x]) for x in chunks]
            sequences, scores = [x.sequences for x in found], [x.scores for x in found]
            return SearchOutput(torch.cat(sequences), torch.cat(scores))

        if not plan:
            return search(slice(None))
        sentences = torch.arange(len(image), device=image.device)
        return in_chunks(sentences) if settings.top_p else plan.distinct(in_chunks)

    def replay(
        self, encodings: list[EncoderOutput], image: Tensor, place: Tensor, words: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """α and Eq. 5 in reading order. This costs less than carrying them through the search."""
        is_word = ends_word(words, self.members[0].vocabularies["skeleton"])
        position = is_word.flatten().cumsum(0).view_as(words) - 1
        # Eq. 2 pads each image to the one with most words, so a chunk has a share of every image.
        padded = len(encodings[0].features) * int(image.bincount().max() * is_word.sum(1).max())
        numbers = numbers_per_row(self.members, "skeleton", 1) + 2 * encodings[0].features.shape[-1]
        chunks = min(math.ceil(padded / how_many_fit(numbers)), len(words))
        whole: list[Tensor] = []
        for rows in (slice(start, None, chunks) for start in range(chunks)):
            parts = self._replay_chunk(encodings, image[rows], place[rows], words[rows])
            whole = whole or [x.new_empty(int(is_word.sum()), x.shape[1]) for x in parts]
            for joined, part in zip(whole, parts, strict=True):
                joined[position[rows][is_word[rows]]] = part
        return whole[0], whole[1:]

    def _replay_chunk(
        self, encodings: list[EncoderOutput], image: Tensor, place: Tensor, words: Tensor
    ) -> list[Tensor]:
        """The first member's α, then each member's Eq. 5."""
        packed = PackedTokens.of(with_end_tokens(words))
        tokens = self.members[0].word_tokens(packed)
        alphas, first_inputs = [], []
        for member, encoded in zip(self.members, encodings, strict=True):
            output = member.teacher_force(encoded, image, place, packed)
            alphas.append(member.alpha(output, tokens))
            if "attributes" not in member.vocabularies:
                break
            eq_5 = cast("SkeletonDecoder", member).first_inputs(encoded, output, tokens, alphas[-1])
            first_inputs.append(eq_5)
        return [alphas[0], *first_inputs]
