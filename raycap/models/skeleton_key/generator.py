"""Captioning as in Skeleton Key (Wang et al. 2017): two passes, and the length factor of Eq. 7.

1. The skeleton pass searches the Skel-LSTM, then reads its skeletons again for α and Eq. 5.
2. The attribute pass searches the Attr-LSTM for each skeleton word. The attributes go just
   before their word (section 3.2, "Fusion of Skeleton-Attributes").

Each pass has its own beam and γ. A flat decoder has only the first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import Diverged
from raycap.models.devices import autocast
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import NEG_INF, SearchOutput, ensemble_of
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.sequences import Memory, SkeletonWords
from raycap.models.skeleton_key.vocabulary import END, SPECIAL_TOKENS, START, Vocabulary
from raycap.models.skeleton_key.word_rules import (
    Attributes,
    WordRules,
    least_repeating,
    repeats_in,
    through_sentences,
)
from raycap.text.decompose import Decomposition

Features = Sequence[np.ndarray | Tensor]  # [images, L, channels] for each member of an ensemble.
Search = tuple[Any, Any, Tensor, GenerationConfig]  # A model, its state, first tokens and config.

_OTHER_PHRASES = 8  # Tried for each word of a caption that repeats itself.
_BATCH = 64  # Images. Enough for fast matrix products.
# The numbers that one search may hold: 512 MB. Usual settings need a tenth for a batch.
_MAX_NUMBERS = 1 << 27


def length_factor(vocabulary: Vocabulary, gamma: float, device: torch.device) -> Tensor:
    """Eq. 7: log P̂ = log P + γ · l, for a sentence of l words.

    As in section 3.3, γ is added during the search, to each word's log-probability but not to the
    end token's. This is that bonus for each token [V], which `search.score_tokens` adds. A rare
    word is two tokens, and earns γ once.
    """
    return gamma * vocabulary.ends_word(torch.arange(len(vocabulary), device=device))


@dataclass(frozen=True)
class Sentences:
    """The sentences to write. Without paragraphs, each image has one, whose place is 0."""

    image: np.ndarray
    place: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Sentences":
        return Sentences(self.image[rows], self.place[rows])


@dataclass(frozen=True)
class Skeletons:
    """The result of a skeleton pass. Any number of attribute passes can follow it."""

    sentences: Sentences
    hypotheses: list[Hypothesis]  # Without attributes. Some for each sentence.
    sentence: np.ndarray  # Which sentence each is for.
    words: list[SkeletonWords]  # For each member. Empty if they are flat.
    count: int


class Generator:
    """The `members` of an ensemble share their vocabularies. Attention maps are the first one's."""

    def __init__(self, members: Sequence[Decoder]) -> None:
        self.members, self.device = members, members[0].device
        self.vocabularies, self.is_flat = members[0].vocabularies, members[0].config.is_flat

    def generate(
        self, features: Features, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, up to `count` captions with the best first, or `count` samples."""
        passes = self.generate_skeletons(features, settings, count)
        return [captions for done in passes for captions in self.add_attributes(done, settings)]

    # The skeleton pass

    def generate_skeletons(
        self, features: Features, settings: DecodeConfig, count: int = 1
    ) -> Iterator[Skeletons]:
        size = min(_BATCH, _how_many_fit(self.numbers_per_image(settings, count)))
        for start in range(0, len(features[0]), size):
            yield self._skeleton_pass([x[start : start + size] for x in features], settings, count)

    @torch.no_grad()
    def _skeleton_pass(self, features: Features, settings: DecodeConfig, count: int) -> Skeletons:
        with autocast(self.device):
            memories = self.encode(features, settings)
            sentences = self.plan(memories, settings, count)
            found = self.search_skeletons(memories, sentences, settings, count)
            scores = found.scores.cpu().numpy()  # [sentences, kept]
            is_found = np.isfinite(scores)
            if not is_found[:, 0].all():
                raise Diverged(
                    "The model's scores are not finite (NaN): its training diverged. "
                    "Train again with a lower learning_rate."
                )
            sentence, _ = is_found.nonzero()
            tokens = found.sequences.cpu().numpy()[is_found]
            maps, words = self.replay(memories, sentences[sentence], tokens)
        skeletons = map(self.vocabularies["skeleton"].decode, tokens.tolist())
        hypotheses = [
            Hypothesis(Decomposition.flat(skeleton), score, alpha)
            for skeleton, score, alpha in zip(
                skeletons, scores[is_found].tolist(), maps, strict=True
            )
        ]
        return Skeletons(sentences, hypotheses, sentence, words, count)

    def encode(self, features: Features, settings: DecodeConfig) -> list[Memory]:
        pairs = zip(self.members, features, strict=True)
        return [member.encode(x, settings.sentences) for member, x in pairs]

    def plan(self, memories: list[Memory], settings: DecodeConfig, count: int) -> Sentences:
        image = np.arange(len(memories[0].values))
        return Sentences(image, np.zeros_like(image))

    def search_skeletons(
        self,
        memories: list[Memory],
        sentences: Sentences,
        settings: DecodeConfig,
        count: int,
        excluded: Tensor | None = None,
    ) -> SearchOutput:
        keep, beam = self._skeleton_widths(settings, count)
        numbers = beam * self._numbers_per_row("skeleton", settings.skeleton_words)
        found = []
        for rows in _chunks(len(sentences.image), numbers):
            search = self.skeleton_search(memories, sentences[rows], settings)
            barred = None if excluded is None else excluded[rows]
            found.append(_run(search, settings, beam, keep, barred))
        sequences, scores = [x.sequences for x in found], [x.scores for x in found]
        return SearchOutput(torch.cat(sequences), torch.cat(scores))

    def skeleton_search(
        self, memories: list[Memory], sentences: Sentences, settings: DecodeConfig
    ) -> Search:
        pairs = zip(self.members, memories, strict=True)
        states = [member.start(x, sentences.image, sentences.place) for member, x in pairs]
        model, state = ensemble_of([member.skeleton for member in self.members], states)
        gamma, max_words = settings.skeleton_gamma, settings.skeleton_words
        config, _ = self._config("skeleton", gamma, max_words, settings)
        first = torch.full((len(sentences.image),), START, device=self.device)
        return model, state, first, replace(config, min_length=1)

    def replay(
        self, memories: list[Memory], sentences: Sentences, tokens: np.ndarray
    ) -> tuple[list[np.ndarray], list[SkeletonWords]]:
        """Read finished skeletons [sentences, steps] -> each one's α, and each member's Eq. 5.

        Only the winners are read, which costs less than carrying states through the search.
        """
        alphas, chunks = [], []
        for rows in _chunks(len(tokens), tokens.shape[1] * self._numbers_per_word()):
            image, place = sentences.image[rows], sentences.place[rows]
            words: list[SkeletonWords] = []
            for member, memory in zip(self.members, memories, strict=True):
                trace, ends = member.read(memory, image, place, tokens[rows])
                alpha = member.alpha(trace, ends)  # Eq. 1 or Eq. 6
                if not words:  # The first member.
                    alphas.append(alpha.float().cpu().numpy())
                if self.is_flat:
                    break
                words.append(member.skeleton_words(trace, ends, alpha))  # Eq. 5
            chunks.append(words)
        lengths = self.vocabularies["skeleton"].ends_word(tokens).sum(1)
        maps = np.split(np.concatenate(alphas), lengths.cumsum()[:-1])
        return maps, list(map(SkeletonWords.joined, zip(*chunks, strict=True)))

    # The attribute pass

    def add_attributes(
        self, skeletons: Skeletons, settings: DecodeConfig
    ) -> list[list[Hypothesis]]:
        """For each image, its best captions or its samples."""
        captions = skeletons.hypotheses
        if not self.is_flat:
            heads = [caption.parts.skeleton for caption in captions]
            found = self._attribute_pass(skeletons.words, heads, settings)
            captions = [
                replace(x, parts=Decomposition(x.parts.skeleton, attributes), score=x.score + score)
                for x, (attributes, score) in zip(captions, found, strict=True)
            ]
        choices: list[list[Hypothesis]] = [[] for _ in skeletons.sentences.image]
        for sentence, caption in zip(skeletons.sentence, captions, strict=True):
            choices[sentence].append(caption)
        return self.choose(choices, skeletons, settings)

    def choose(
        self, choices: list[list[Hypothesis]], skeletons: Skeletons, settings: DecodeConfig
    ) -> list[list[Hypothesis]]:
        """From the captions of each sentence, those of each image."""
        return choices if settings.top_p else [best_first(x)[: skeletons.count] for x in choices]

    def _attribute_pass(
        self, words: list[SkeletonWords], skeletons: list[list[str]], settings: DecodeConfig
    ) -> list[Attributes]:
        if self.members[0].attributes.reads_sentences:
            return [best for best, *_ in self.search_attributes(words, settings, skeletons)]
        by_word = iter(self.search_attributes([x.apart() for x in words], settings))
        chosen = [[next(by_word)[0] for _ in skeleton] for skeleton in skeletons]
        if size := settings.no_repeat:
            # Words that are described apart cannot see a repeat that spans them.
            pairs = zip(skeletons, chosen, strict=True)
            repeating = np.flatnonzero([repeats_in(skeleton, x, size) for skeleton, x in pairs])
            words = [x[repeating].apart() for x in words]
            others = iter(self.search_attributes(words, settings, count=_OTHER_PHRASES))
            for n in repeating:
                choices = [[best, *next(others)] for best in chosen[n]]
                chosen[n] = least_repeating(skeletons[n], choices, size)
        return [([x for (x,), _ in some], sum(score for _, score in some)) for some in chosen]

    @torch.no_grad()
    def search_attributes(
        self,
        words: list[SkeletonWords],
        settings: DecodeConfig,
        skeletons: list[list[str]] | None = None,
        count: int = 1,
    ) -> list[list[Attributes]]:
        """Up to `count` results for each word, as in the paper, or for each of the `skeletons`."""
        lengths, beam = words[0].lengths, max(settings.attribute_beam, count)
        longest = lengths.max(initial=0) * (2 * settings.attribute_words + 1)
        results = []
        for rows in _chunks(len(lengths), beam * self._numbers_per_row("attributes", longest)):
            heads = [skeletons[row] for row in rows] if skeletons else None
            with autocast(self.device):
                search = self.attribute_search([x[rows] for x in words], settings, heads)
                found = _run(search, settings, beam, count)
            sequences, scores = found.sequences.tolist(), found.scores.tolist()
            for n, length in enumerate(lengths[rows]):
                scored = zip(sequences[n], scores[n], strict=True)
                results.append([(self._phrases(x)[:length], y) for x, y in scored if y != NEG_INF])
        return results

    def attribute_search(
        self, words: list[SkeletonWords], settings: DecodeConfig, skeletons: list[list[str]] | None
    ) -> Search:
        models = [member.attributes for member in self.members]
        model, state = ensemble_of(models, [m.start(x) for m, x in zip(models, words, strict=True)])
        gamma, max_words = settings.attribute_gamma, settings.attribute_words
        config, rules = self._config("attributes", gamma, max_words, settings)
        first = torch.full((len(words[0].lengths),), START, device=self.device)
        if skeletons:
            config = through_sentences(config, rules, skeletons)
        return model, state, first, config

    def _phrases(self, tokens: list[int]) -> list[list[str]]:
        """The words before, between and after the END tokens."""
        ends = [place for place, token in enumerate(tokens) if token == END]
        decode = self.vocabularies["attributes"].decode
        return [decode(tokens[start:stop]) for start, stop in pairwise([0, *ends, len(tokens)])]

    # Both passes

    def _config(
        self, part: str, gamma: float, max_words: int, settings: DecodeConfig
    ) -> tuple[GenerationConfig, WordRules]:
        vocabulary, penalty = self.vocabularies[part], settings.repeat_penalty
        bonus = length_factor(vocabulary, gamma, self.device)  # Eq. 7
        repeat_cost = penalty + max(gamma, 0) if penalty else 0  # A repeat also loses its γ.
        rules = WordRules(vocabulary, max_words, repeat_cost, self.device)
        config = GenerationConfig(
            SPECIAL_TOKENS,
            gamma,
            max_length=max_words * (2 if vocabulary.rare else 1),
            no_repeat=settings.no_repeat,
            bonus=lambda so_far: bonus,
            rules=rules if vocabulary.rare or penalty else None,  # The paper has neither.
        )
        return config, rules

    def _skeleton_widths(self, settings: DecodeConfig, count: int) -> tuple[int, int]:
        """For each sentence: the skeletons to keep, and the rows of its search."""
        if settings.top_p:
            return count, count
        keep = count if self.is_flat else max(count, settings.candidates)
        return keep, max(settings.skeleton_beam, keep)

    def numbers_per_image(self, settings: DecodeConfig, count: int) -> int:
        """About what an image's skeleton pass holds in memory."""
        keep, beam = self._skeleton_widths(settings, count)
        search = beam * self._numbers_per_row("skeleton", settings.skeleton_words)
        return search + keep * 2 * settings.skeleton_words * self._numbers_per_word()

    def _numbers_per_row(self, part: str, length: int) -> int:
        """About what a hypothesis holds during a step: logits, gates, and its words so far."""
        numbers = 16 * length
        for member in self.members:
            config, is_skeleton = member.config, part == "skeleton"
            hidden = config.hidden if is_skeleton else config.attribute_hidden
            numbers += 4 * len(self.vocabularies[part]) + 16 * hidden
            if is_skeleton and config.sequence == "transformer":
                numbers += 4 * config.layers * hidden * length  # Keys and values, and their copy.
        return numbers

    def _numbers_per_word(self) -> int:
        """About what `replay` holds for a token: gates, states, α and z_T."""
        return sum(16 * x.config.hidden + 2 * sum(x.shape) for x in self.members)


def _run(
    search: Search, settings: DecodeConfig, beam: int, keep: int, excluded: Tensor | None = None
) -> SearchOutput:
    model, state, first, config = search
    if sampler := NucleusSampler.of(settings):
        return sample(model, state, first, keep, config, sampler)
    return beam_search(model, state, first, beam, config, keep, excluded)


def _how_many_fit(numbers_each: int) -> int:
    return max(_MAX_NUMBERS // numbers_each, 1)


def _chunks(count: int, numbers_each: int) -> list[np.ndarray]:
    """The numbers up to `count`, in runs that fit in memory."""
    size = _how_many_fit(numbers_each)
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
