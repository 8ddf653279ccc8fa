"""The flat and skeleton decoders: sequence models composed into a loss and a decode."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.config import DecodeConfig, ModelConfig
from raycap.errors import RaycapError
from raycap.models.attention import Slots, weighted_sum
from raycap.models.attr_lstm import AttrLSTM
from raycap.models.devices import autocast, to_device
from raycap.models.primed_lstm import PlainLSTM
from raycap.models.search import Found, beam_search
from raycap.models.sequence import Packing, Trace
from raycap.models.skel_lstm import SkelLSTM
from raycap.text.decompose import Decomposition
from raycap.text.vocabulary import END, Vocabularies

if TYPE_CHECKING:  # It would load the libraries that read data, which the models do not need.
    from raycap.data.batches import Batch

_DECODE_BATCH = 64

# Gives Eq. 6 for some tokens of a trace, as SkelLSTM.post_word_alpha does.
Refine = Callable[[Trace, Tensor], Tensor]
# By part: the summed negative log-likelihood, and the number of tokens in the sum.
Losses = dict[str, tuple[Tensor, int]]


@dataclass(frozen=True)
class Decoded:
    """One image's caption."""

    parts: Decomposition
    score: float  # Eq. 7, summed over the skeleton and its attributes.
    attention: np.ndarray  # [skeleton words, L] Post-word α if the model uses it, else pre-word.


@dataclass(frozen=True)
class Outline:
    """For each sentence of some paragraphs: its image, and the topic LSTM's α."""

    image: list[int]
    attention: np.ndarray


@dataclass(frozen=True)
class Draft:
    """The sentences that the search found, and their trace."""

    found: Found
    trace: Trace
    outline: Outline | None = None

    def __post_init__(self) -> None:
        if not self.found.scores.isfinite().all():
            raise RaycapError(
                "The model's scores are not finite (NaN): its training diverged. "
                "Train again with a lower learning_rate."
            )

    def words(self) -> Tensor:
        """The trace's tokens in reading order, without the end tokens."""
        tokens = self.trace.packing.row.argsort(stable=True)
        return tokens[self.trace.packing.targets[tokens] != END]


@dataclass(frozen=True)
class Skeletons:
    """The skeleton pass over some images. Any number of attribute passes can follow it."""

    decoded: list[Decoded]  # One for each sentence.
    first_inputs: Tensor | None  # Eq. 5 for every word, image after image.
    outline: Outline | None


class Decoder(nn.Module):
    """What all decoders share: a Skel-LSTM, and the search for its sentence."""

    def __init__(self, vocabularies: Vocabularies, shape: tuple[int, int], config: ModelConfig):
        super().__init__()
        self.vocabularies, self.shape, self.config = vocabularies, shape, config
        self.skeleton = self._new_skeleton(len(vocabularies["skeleton"]))
        self.post_word = False

    @property
    def device(self) -> torch.device:
        return self.skeleton.output.weight.device

    def terms(self, parts: Collection[str]) -> list[str]:
        """The losses that training those parts gives."""
        return list(parts)

    def forward(
        self,
        batch: Batch,
        parts: Collection[str],
        refine: Refine | None = None,
        features: Tensor | None = None,
    ) -> Losses:
        """The teacher-forced loss of each of `parts`. `features` replace those of the batch."""
        grid = self._normalised(batch.features if features is None else features)
        trace, more = self._teacher_forced(grid, batch)
        losses = {}
        if "skeleton" in parts:
            losses = more | {"skeleton": self.skeleton.loss(trace.readout, trace.packing)}
        if "attributes" in parts:
            losses["attributes"] = self._attribute_loss(batch, grid, trace, refine)
        return losses

    def decode_skeletons(self, features: np.ndarray, settings: DecodeConfig) -> Skeletons:
        raise NotImplementedError

    def decode_attributes(self, skeletons: Skeletons, settings: DecodeConfig) -> list[Decoded]:
        raise NotImplementedError

    def decode(self, features: np.ndarray, settings: DecodeConfig) -> list[Decoded]:
        passes = (self.decode_skeletons(batch, settings) for batch in in_batches(features))
        return [caption for done in passes for caption in self.decode_attributes(done, settings)]

    def _attribute_loss(
        self, batch: Batch, features: Tensor, trace: Trace, refine: Refine | None
    ) -> tuple[Tensor, int]:
        raise NotImplementedError

    def _new_skeleton(self, words: int) -> SkelLSTM | PlainLSTM:
        if self.config.attention:
            return SkelLSTM(words, self.shape, self.config)
        return PlainLSTM(words, self.shape[1], self.config)

    def _teacher_forced(self, features: Tensor, batch: Batch) -> tuple[Trace, Losses]:
        """The pass, and any loss of the Skel-LSTM's besides that of its words."""
        image, targets = self._tensor(batch.image), self._tensor(batch.skeleton)
        return self.skeleton(self.skeleton.remember(features), image, targets), {}

    def _draft(self, features: Tensor, settings: DecodeConfig) -> Draft:
        beam, gamma = settings.skeleton_beam, settings.skeleton_gamma
        memory = self.skeleton.remember(features)
        found = beam_search(self.skeleton, memory, beam, gamma, settings.skeleton_words, 1)
        # Replaying the winners costs less than carrying each beam's history through the search.
        image = torch.arange(len(features), device=self.device)
        return Draft(found, self.skeleton(memory, image, found.ended()))

    def _without_attributes(self, found: Found, alpha: Tensor) -> list[Decoded]:
        sentences = list(map(self.vocabularies["skeleton"].decode, found.words.tolist()))
        maps = np.split(alpha.float().cpu().numpy(), np.cumsum(list(map(len, sentences)))[:-1])
        return [
            Decoded(Decomposition(words, [[] for _ in words]), score, attention)
            for words, score, attention in zip(sentences, found.scores.tolist(), maps, strict=True)
        ]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def _normalised(self, features: np.ndarray | Tensor) -> Tensor:
        # Encoders differ widely in scale; this lets one learning rate serve them all.
        values = features if isinstance(features, Tensor) else self._tensor(features)
        values = values.to(self.skeleton.output.weight.dtype)
        return F.layer_norm(values, values.shape[-1:])


class FlatDecoder(Decoder):
    """The baseline: every word is a skeleton word."""

    @torch.no_grad()
    def decode_skeletons(self, features: np.ndarray, settings: DecodeConfig) -> Skeletons:
        with autocast(self.device):
            draft = self._draft(self._normalised(features), settings)
        sentences = self._without_attributes(draft.found, draft.trace.alpha[draft.words()])
        return Skeletons(sentences, None, draft.outline)

    def decode_attributes(self, skeletons: Skeletons, settings: DecodeConfig) -> list[Decoded]:
        return skeletons.decoded


class SkeletonDecoder(Decoder):
    """Skeleton Key: a Skel-LSTM names things, and an Attr-LSTM describes each of its words."""

    def __init__(self, vocabularies: Vocabularies, shape: tuple[int, int], config: ModelConfig):
        super().__init__(vocabularies, shape, config)
        self.attributes = AttrLSTM(len(vocabularies["attributes"]), shape[1], config)

    @torch.no_grad()
    def decode_skeletons(self, features: np.ndarray, settings: DecodeConfig) -> Skeletons:
        with autocast(self.device):
            grid = self._normalised(features)
            draft = self._draft(grid, settings)
            trace, tokens = draft.trace, draft.words()
            alpha = self._alpha(trace, tokens)
            first_inputs = self._first_inputs(grid, trace, tokens, alpha)
        return Skeletons(self._without_attributes(draft.found, alpha), first_inputs, draft.outline)

    @torch.no_grad()
    def decode_attributes(self, skeletons: Skeletons, settings: DecodeConfig) -> list[Decoded]:
        assert skeletons.first_inputs is not None
        beam, gamma = settings.attribute_beam, settings.attribute_gamma
        with autocast(self.device):
            found = beam_search(
                self.attributes, skeletons.first_inputs, beam, gamma, settings.attribute_words
            )
        phrases = list(map(self.vocabularies["attributes"].decode, found.words.tolist()))
        scores, end, merged = found.scores.tolist(), 0, []
        for bare in skeletons.decoded:
            start, end = end, end + len(bare.parts.skeleton)
            parts = Decomposition(bare.parts.skeleton, phrases[start:end])
            merged.append(replace(bare, parts=parts, score=bare.score + sum(scores[start:end])))
        return merged

    @torch.no_grad()
    def both_alphas(self, features: np.ndarray, settings: DecodeConfig) -> np.ndarray:
        """Pre-word and post-word α of the decoded skeletons, to look at -> [words, 2, L]."""
        assert isinstance(self.skeleton, SkelLSTM)
        with autocast(self.device):
            draft = self._draft(self._normalised(features), settings)
            trace, tokens = draft.trace, draft.words()
            both = trace.alpha[tokens], self.skeleton.post_word_alpha(trace, tokens)
        return torch.stack([alpha.float() for alpha in both], dim=1).cpu().numpy()

    def _attribute_loss(
        self, batch: Batch, features: Tensor, trace: Trace, refine: Refine | None
    ) -> tuple[Tensor, int]:
        words = trace.packing
        tokens = (words.targets != END).nonzero().squeeze(1)
        first = self._first_inputs(features, trace, tokens, self._alpha(trace, tokens, refine))
        packing = Packing.of(self._tensor(batch.attributes)[words.row[tokens], words.time[tokens]])
        return self.attributes.loss(self.attributes(first, packing), packing)

    def _alpha(self, trace: Trace, tokens: Tensor, refine: Refine | None = None) -> Tensor:
        if not self.post_word:
            return trace.alpha[tokens]
        assert isinstance(self.skeleton, SkelLSTM)
        return (refine or self.skeleton.post_word_alpha)(trace, tokens)

    def _first_inputs(
        self, features: Tensor, trace: Trace, tokens: Tensor, alpha: Tensor
    ) -> Tensor:
        context = None
        if self.config.attention:
            # z_T is over the encoder's own features: the projection may have shed colour.
            context = weighted_sum(alpha, features, Slots.of(trace.image[tokens]))
        word = self.skeleton.word_gates.embedding(trace.packing.targets[tokens])
        hidden = trace.hidden_at(tokens, self.config.attribute_state)
        return self.attributes.first_input(context, word, hidden)


def in_batches(features: np.ndarray) -> list[np.ndarray]:
    """Pieces that make large products, and logits of a bounded size."""
    return [features[i : i + _DECODE_BATCH] for i in range(0, len(features), _DECODE_BATCH)]
