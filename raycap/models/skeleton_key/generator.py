"""Captioning as in Skeleton Key (Wang et al. 2017): two passes, and the length factor of Eq. 7.

1. The skeleton pass searches the Skel-LSTM, then reads its skeletons again for α and Eq. 5.
2. The attribute pass searches the Attr-LSTM for each skeleton word. The attributes go just
   before their word (section 3.2, "Fusion of Skeleton-Attributes").

Each pass has its own beam and γ. A flat decoder has only the first. To read this as the paper,
take `decoders` as one decoder and `count` as 1, and skip the calls to `word_rules.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.errors import Diverged
from raycap.models.devices import autocast
from raycap.models.generation.config import GenerationConfig
from raycap.models.generation.search import SearchOutput, search_or_sample
from raycap.models.outputs import Hypothesis, best_first
from raycap.models.skeleton_key.decoder import Decoder
from raycap.models.skeleton_key.ensemble import DecoderEnsemble, Features, Sentences, chunks
from raycap.models.skeleton_key.sequences import Memory, SkeletonWords
from raycap.models.skeleton_key.vocabulary import SPECIAL_TOKENS, Vocabulary
from raycap.models.skeleton_key.word_rules import Attributes, with_fewer_repeats, with_word_rules
from raycap.text.decompose import Decomposition


def length_factor(vocabulary: Vocabulary, gamma: float, device: torch.device) -> Tensor:
    """Eq. 7: log P̂ = log P + γ · l, for a sentence of l words.

    As in section 3.3, γ is added during the search, to each word's log-probability but not to the
    end token's. This is that bonus for each token [V], which `search.score_tokens` adds. A rare
    word is two tokens, and earns γ once.
    """
    return gamma * vocabulary.ends_word(torch.arange(len(vocabulary), device=device))


@dataclass(frozen=True)
class Skeletons:
    """The result of a skeleton pass. Any number of attribute passes can follow it."""

    sentences: Sentences
    hypotheses: list[Hypothesis]  # Without attributes. Some for each sentence.
    sentence: np.ndarray  # Which sentence each is for.
    words: list[SkeletonWords]  # Eq. 5 for each decoder. Empty if they are flat.


class Generator:
    def __init__(self, members: Sequence[Decoder]) -> None:
        self.decoders = DecoderEnsemble(members)
        self.device, self.vocabularies = self.decoders.device, self.decoders.vocabularies
        self.is_flat = self.decoders.config.is_flat

    def generate(
        self, features: Features, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, up to `count` captions with the best first, or `count` samples."""
        captions = []
        for skeletons in self.skeleton_pass(features, settings, count):
            captions += self.attribute_pass(skeletons, settings, count)
        return captions

    # The skeleton pass

    @torch.no_grad()
    def skeleton_pass(
        self, features: Features, settings: DecodeConfig, count: int = 1
    ) -> Iterator[Skeletons]:
        """The skeletons of each batch of images."""
        keep = count if settings.top_p or self.is_flat else max(count, settings.candidates)
        for batch in self.decoders.batches(features, settings, count):
            with autocast(self.device):
                memories = self.decoders.encode(batch, settings)
                sentences = self.plan(memories, settings, count)
                found = self.search_skeletons(memories, sentences, settings, keep)
                sentence, tokens, scores = _finished(found)
                alphas, words = self.decoders.replay(memories, sentences[sentence], tokens)
            skeletons = map(self.vocabularies["skeleton"].decode, tokens.tolist())
            hypotheses = [
                Hypothesis(Decomposition.flat(skeleton), score, alpha)
                for skeleton, score, alpha in zip(skeletons, scores.tolist(), alphas, strict=True)
            ]
            yield Skeletons(sentences, hypotheses, sentence, words)

    def plan(self, memories: list[Memory], settings: DecodeConfig, count: int) -> Sentences:
        image = np.arange(len(memories[0].values))
        return Sentences(image, np.zeros_like(image))

    def search_skeletons(
        self, memories: list[Memory], sentences: Sentences, settings: DecodeConfig, keep: int
    ) -> SearchOutput:
        start = self.decoders.start_skeletons(memories, sentences)
        config = self.skeleton_config(settings)
        return search_or_sample(*start, settings.skeleton_beam, config, keep, settings)

    def skeleton_config(self, settings: DecodeConfig) -> GenerationConfig:
        vocabulary, gamma = self.vocabularies["skeleton"], settings.skeleton_gamma
        bonus = length_factor(vocabulary, gamma, self.device)  # Eq. 7
        config = GenerationConfig(
            SPECIAL_TOKENS, gamma, settings.skeleton_words, min_length=1, bonus=lambda _: bonus
        )
        return with_word_rules(config, vocabulary, settings, self.device)

    # The attribute pass

    def attribute_pass(
        self, skeletons: Skeletons, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        """For each image, its best captions or its samples."""
        choices = self.fuse(skeletons, settings)
        return choices if settings.top_p else [best_first(some)[:count] for some in choices]

    def fuse(self, skeletons: Skeletons, settings: DecodeConfig) -> list[list[Hypothesis]]:
        """Each sentence's skeletons with their attributes. A score is the sum of both passes'."""
        captions = list(skeletons.hypotheses)
        if not self.is_flat:
            heads = [caption.parts.skeleton for caption in captions]
            found = self._best_attributes(skeletons.words, heads, settings)
            for n, (attributes, score) in enumerate(found):
                parts = Decomposition(heads[n], attributes)
                captions[n] = replace(captions[n], parts=parts, score=captions[n].score + score)
        choices: list[list[Hypothesis]] = [[] for _ in skeletons.sentences.image]
        for sentence, caption in zip(skeletons.sentence, captions, strict=True):
            choices[sentence].append(caption)
        return choices

    def _best_attributes(
        self, words: list[SkeletonWords], skeletons: list[list[str]], settings: DecodeConfig
    ) -> list[Attributes]:
        if self.decoders.config.attribute_context:  # Not in the paper.
            return [best for best, *_ in self.search_attributes(words, settings, skeletons)]

        def for_each_word(rows: np.ndarray, keep: int) -> Iterator[list[Attributes]]:
            apart = [x[rows].apart() for x in words]
            return iter(self.search_attributes(apart, settings, keep=keep))

        found = for_each_word(np.arange(len(skeletons)), keep=1)
        chosen = [[next(found)[0] for _ in skeleton] for skeleton in skeletons]
        if settings.no_repeat:  # Not in the paper.
            chosen = with_fewer_repeats(skeletons, chosen, settings.no_repeat, for_each_word)
        return [([x for (x,), _ in some], sum(score for _, score in some)) for some in chosen]

    @torch.no_grad()
    def search_attributes(
        self,
        words: list[SkeletonWords],
        settings: DecodeConfig,
        skeletons: list[list[str]] | None = None,
        keep: int = 1,
    ) -> list[list[Attributes]]:
        """Up to `keep` results for each word, as in the paper, or for each of the `skeletons`."""
        lengths, beam, results = words[0].lengths, settings.attribute_beam, []
        phrases_of = self.vocabularies["attributes"].decode_phrases
        for rows in chunks(len(lengths), max(beam, keep), lengths.max(initial=0)):
            config = self.attribute_config(settings, skeletons and [skeletons[n] for n in rows])
            with autocast(self.device):
                start = self.decoders.start_attributes([x[rows] for x in words])
                found = search_or_sample(*start, beam, config, keep, settings)
            results += [[(phrases_of(ids), score) for ids, score in x] for x in found.tolist()]
        return results

    def attribute_config(
        self, settings: DecodeConfig, skeletons: list[list[str]] | None
    ) -> GenerationConfig:
        vocabulary, gamma = self.vocabularies["attributes"], settings.attribute_gamma
        bonus = length_factor(vocabulary, gamma, self.device)  # Eq. 7
        config = GenerationConfig(
            SPECIAL_TOKENS, gamma, settings.attribute_words, bonus=lambda _: bonus
        )
        return with_word_rules(config, vocabulary, settings, self.device, skeletons)


def _finished(found: SearchOutput) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each skeleton that was found: its sentence, its tokens and its score."""
    scores = found.scores.cpu().numpy()  # [sentences, keep]
    is_found = np.isfinite(scores)
    if not is_found[:, 0].all():
        raise Diverged(
            "The model's scores are not finite (NaN): its training diverged. "
            "Train again with a lower learning_rate."
        )
    return is_found.nonzero()[0], found.sequences.cpu().numpy()[is_found], scores[is_found]
