"""Generating captions with one decoder or an ensemble: a skeleton pass, and an attribute pass."""

import math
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
from raycap.models.generation.ensemble import ensemble_of
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import SearchOutput
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.context_lstm import ContextLSTM
from raycap.models.skeleton_key.context_search import search_attributes
from raycap.models.skeleton_key.decoders import Decoder, EncoderOutput, SkeletonDecoder
from raycap.models.skeleton_key.repeats import least_repeating, repeats
from raycap.models.skeleton_key.sentence_plan import SentencePlan
from raycap.models.skeleton_key.sequence import PackedTokens, with_end_tokens
from raycap.models.skeleton_key.vocabulary import START
from raycap.models.skeleton_key.word_rules import WordRules, ends_word
from raycap.text.decompose import Decomposition

_BATCH = 64
# The numbers that one search or replay may hold: 512 MB. Usual settings need a tenth for a batch.
_MAX_NUMBERS = 1 << 27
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
        size = min(_BATCH, _how_many_fit(self._numbers_per_image(settings, count)))
        for start in range(0, len(features[0]), size):
            batch = [x[start : start + size] for x in features]
            yield self._skeleton_pass(batch, settings, count)

    def add_attributes(
        self, skeletons: SkeletonPass, settings: DecodeConfig
    ) -> list[list[Hypothesis]]:
        whole = skeletons.hypotheses
        if skeletons.values:
            whole = self._with_attributes_in_context(skeletons, settings)
        elif skeletons.first_inputs:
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

    def _rules(self, part: str, gamma: float, words: int, settings: DecodeConfig) -> WordRules:
        vocabulary = self.members[0].vocabularies[part]
        return WordRules(vocabulary, gamma, words, settings.repeat_penalty, self._device)

    def _attribute_rules(self, settings: DecodeConfig) -> WordRules:
        gamma, words = settings.attribute_gamma, settings.attribute_words
        return self._rules("attributes", gamma, words, settings)

    def _widths(self, settings: DecodeConfig, count: int) -> tuple[int, int]:
        """For each sentence: the skeletons to keep, and the rows of its search."""
        if settings.top_p:
            return count, count
        has_attributes = "attributes" in self.members[0].vocabularies
        keep = max(count, settings.candidates if has_attributes else 1)
        return keep, max(settings.skeleton_beam, keep)

    def _numbers_per_row(self, part: str, length: int) -> int:
        """About what a hypothesis holds during a step: logits, gates, and its words so far."""
        numbers = 16 * length
        for member in self.members:
            config, is_skeleton = member.config, part == "skeleton"
            hidden = config.hidden if is_skeleton else config.attribute_hidden
            numbers += 4 * len(member.vocabularies[part]) + 16 * hidden
            if is_skeleton and config.sequence == "transformer":
                numbers += 4 * config.layers * hidden * length  # Keys and values, and their copy.
        return numbers

    def _numbers_per_image(self, settings: DecodeConfig, count: int) -> int:
        """Its search, and for each word that it may keep, Eq. 5 and α."""
        keep, rows = self._widths(settings, count)
        words, first = settings.skeleton_words, self.members[0]
        kept = first.shape[0] + sum(member.config.embedding for member in self.members)
        sentence = rows * self._numbers_per_row("skeleton", words) + keep * words * kept
        return sentence * (settings.sentences if first.config.level == "paragraph" else 1)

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
        in_context = first_inputs and self.members[0].config.attribute_context
        values = [encoded.values for encoded in encodings] if in_context else []
        return SkeletonPass(bare, rows.tolist(), first_inputs, values, image[rows], plan, count)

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
        rules = self._rules("skeleton", settings.skeleton_gamma, settings.skeleton_words, settings)
        config = rules.generation_config(1, settings.no_repeat)
        keep, beam = self._widths(settings, count)

        def search(rows: Tensor | slice, excluded: Tensor | None = None) -> SearchOutput:
            pairs = zip(self.members, encodings, strict=True)
            states = [member.start(own, image[rows], place[rows]) for member, own in pairs]
            start = ensemble_of([member.skeleton for member in self.members], states)
            first = torch.full_like(image[rows], START)
            if settings.top_p:
                return sample(*start, first, count, config, _sampler(settings))
            return beam_search(*start, first, beam, config, keep, excluded)

        def in_chunks(rows: Tensor, excluded: Tensor | None = None) -> SearchOutput:
            """Even one image's sentences may be too many."""
            size = _how_many_fit(beam * self._numbers_per_row("skeleton", config.max_length))
            chunks = (slice(start, start + size) for start in range(0, len(rows), size))
            found = [search(rows[x], None if excluded is None else excluded[x]) for x in chunks]
            sequences, scores = [x.sequences for x in found], [x.scores for x in found]
            return SearchOutput(torch.cat(sequences), torch.cat(scores))

        if not plan:
            return search(slice(None))
        sentences = torch.arange(len(image), device=image.device)
        return in_chunks(sentences) if settings.top_p else plan.distinct(in_chunks)

    def _replay(
        self, encodings: list[EncoderOutput], image: Tensor, place: Tensor, words: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """α and Eq. 5 in reading order. This costs less than carrying them through the search."""
        is_word = ends_word(words, self.members[0].vocabularies["skeleton"])
        position = is_word.flatten().cumsum(0).view_as(words) - 1
        # Eq. 2 pads each image to the one with most words, so a chunk has a share of every image.
        padded = len(encodings[0].features) * int(image.bincount().max() * is_word.sum(1).max())
        numbers = self._numbers_per_row("skeleton", 1) + 2 * encodings[0].features.shape[-1]
        chunks = min(math.ceil(padded / _how_many_fit(numbers)), len(words))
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

    @torch.no_grad()
    def _with_attributes_in_context(
        self, skeletons: SkeletonPass, settings: DecodeConfig
    ) -> list[Hypothesis]:
        models = [cast("ContextLSTM", member.attributes) for member in self.members]
        rules, whole, first_word = self._attribute_rules(settings), list[Hypothesis](), 0
        longest = settings.skeleton_words * (2 * settings.attribute_words + 1)
        size = _how_many_fit(settings.attribute_beam * self._numbers_per_row("attributes", longest))
        for start in range(0, len(skeletons.hypotheses), size):
            rows = slice(start, start + size)
            bare, image = skeletons.hypotheses[rows], skeletons.image[rows]
            heads = [one.parts.skeleton for one in bare]
            lengths = torch.tensor(list(map(len, heads)), device=self._device)
            words = slice(first_word, first_word := first_word + sum(map(len, heads)))
            with autocast(self._device):
                inputs = zip(models, skeletons.first_inputs, skeletons.values, strict=True)
                states = [
                    m.begin(m.context(x[words], lengths, v), lengths, image) for m, x, v in inputs
                ]
                found = search_attributes(*ensemble_of(models, states), heads, rules, settings)
            whole += [
                replace(one, parts=Decomposition(own, phrases), score=one.score + score)
                for one, own, (phrases, score) in zip(bare, heads, found, strict=True)
            ]
        return whole

    def _with_attributes(self, skeletons: SkeletonPass, settings: DecodeConfig) -> list[Hypothesis]:
        bare, size = skeletons.hypotheses, settings.no_repeat
        ends = np.cumsum([len(one.parts.skeleton) for one in bare]).tolist()
        spans = list(map(range, [0, *ends], ends))
        best = [first for first, *_ in self._phrases(skeletons.first_inputs, settings, 1)]
        whole = [_merged(x, [best[n] for n in span]) for x, span in zip(bare, spans, strict=True)]
        # Each word's attributes are written apart, so only the merged caption shows a repeat.
        if again := [n for n, one in enumerate(whole) if size and repeats(one.parts.words(), size)]:
            inputs = [x[[word for n in again for word in spans[n]]] for x in skeletons.first_inputs]
            more = self._phrases(inputs, settings, _ALTERNATIVE_PHRASES)
            for n in again:
                choices = [[best[word], *next(more)] for word in spans[n]]
                whole[n] = _merged(bare[n], least_repeating(bare[n].parts.skeleton, choices, size))
        return whole

    def _phrases(
        self, first_inputs: list[Tensor], settings: DecodeConfig, count: int
    ) -> Iterator[list[Phrase]]:
        """For each skeleton word, up to `count`."""
        rows = count if settings.top_p else max(settings.attribute_beam, count)
        size = _how_many_fit(rows * self._numbers_per_row("attributes", settings.attribute_words))
        for chunk in zip(*(x.split(size) for x in first_inputs), strict=True):
            yield from self._search_phrases(chunk, settings, count)

    @torch.no_grad()
    def _search_phrases(
        self, first_inputs: Sequence[Tensor], settings: DecodeConfig, count: int
    ) -> list[list[Phrase]]:
        members = cast("Sequence[SkeletonDecoder]", self.members)
        models = [member.attributes for member in members]
        first = torch.full((len(first_inputs[0]),), START, device=self._device)
        config = self._attribute_rules(settings).generation_config(0, settings.no_repeat)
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


def _how_many_fit(numbers_each: int) -> int:
    return max(_MAX_NUMBERS // numbers_each, 1)


def _sampler(settings: DecodeConfig) -> NucleusSampler:
    return NucleusSampler(settings.top_p, settings.temperature)


def _merged(bare: Hypothesis, phrases: list[Phrase]) -> Hypothesis:
    parts = Decomposition(bare.parts.skeleton, [words for words, _ in phrases])
    return replace(bare, parts=parts, score=bare.score + sum(score for _, score in phrases))
