"""The flat and skeleton decoders: sequence models composed into a loss. A Writer searches them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.config import DecodeConfig, ModelConfig
from raycap.models.devices import autocast, to_device
from raycap.models.generation.beam_search import Condition, ended
from raycap.models.generation.sampling import NucleusSampler
from raycap.models.outputs import Hypothesis
from raycap.models.skeleton_key.attention import RowLayout, weighted_sum
from raycap.models.skeleton_key.attr_lstm import AttrLSTM
from raycap.models.skeleton_key.generator import Generator
from raycap.models.skeleton_key.output import LossWeights
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens
from raycap.models.skeleton_key.show_and_tell import ShowAndTellLSTM
from raycap.models.skeleton_key.skel_lstm import SkelLSTM
from raycap.models.skeleton_key.topic_lstm import Topics
from raycap.models.skeleton_key.transformer import Transformer
from raycap.models.skeleton_key.vocabulary import END, Vocabularies

if TYPE_CHECKING:  # It would load the libraries that read data, which the models do not need.
    from raycap.data.loader.batches import Batch

# Gives Eq. 6 for some tokens of a trace, as SkelLSTM.post_word_alpha does.
Refine = Callable[[DecoderOutput, Tensor], Tensor]
# By part: the summed cross-entropy, and the number of tokens in the sum.
Losses = dict[str, tuple[Tensor, int]]


@dataclass(frozen=True)
class TeacherForcingOptions:
    """What training may change about a teacher-forced pass."""

    smoothing: float = 0.0
    scheduled_sampling: float = 0.0  # The share of the skeleton's inputs that are its own guesses.


@dataclass(frozen=True)
class EncoderOutput:
    """Some images, as a decoder sees them before its first word."""

    features: Tensor  # [images, L, D], normalised
    memory: Any  # What the skeleton's sequence model remembers of them.
    topics: Topics | None = None


class Decoder(nn.Module):
    """The flat decoder, the paper's baseline: every word is a skeleton word.

    A sentence is known by its `image`, and by its `place` in a paragraph.
    """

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
        teaching: TeacherForcingOptions = TeacherForcingOptions(),
    ) -> Losses:
        """The teacher-forced loss of each of `parts`. `features` replace those of the batch."""
        sentences = int(batch.sentence.max()) + 2
        view = self.look(batch.features if features is None else features, sentences)
        image, place, targets = map(self._tensor, (batch.image, batch.sentence, batch.skeleton))
        fed = None
        if teaching.scheduled_sampling and "skeleton" in parts:
            fed = self._sample_inputs(view, image, place, targets, teaching.scheduled_sampling)
        trace = self.follow(view, image, place, PackedTokens.of(targets, fed))
        weights = None if batch.advantage is None else self._tensor(batch.advantage)
        marking, losses = LossWeights(teaching.smoothing, weights), {}
        if "skeleton" in parts:
            losses = self._skeleton_losses(batch, view, trace, marking)
        if "attributes" in parts:
            losses["attributes"] = self._attribute_loss(batch, view, trace, marking, refine)
        return losses

    def decode(self, features: np.ndarray, settings: DecodeConfig) -> list[Hypothesis]:
        return [best for best, *_ in Generator([self]).write([features], settings)]

    def look(self, features: np.ndarray | Tensor, sentences: int) -> EncoderOutput:
        values = to_device(features, self.device).to(self.skeleton.output.weight.dtype)
        # Encoders differ widely in scale; this lets one learning rate serve them all.
        values = F.layer_norm(values, values.shape[-1:])
        return EncoderOutput(values, self.skeleton.encode(values))

    def condition(self, view: EncoderOutput, image: Tensor, place: Tensor) -> Condition:
        """What a search for those sentences starts from. Here there is one for each image."""
        return view.memory

    def follow(
        self, view: EncoderOutput, image: Tensor, place: Tensor, packing: PackedTokens
    ) -> DecoderOutput:
        return self.skeleton(view.memory, image, packing)

    def alpha(self, trace: DecoderOutput, tokens: Tensor, refine: Refine | None = None) -> Tensor:
        if not self.post_word:
            return trace.alpha[tokens]
        assert isinstance(self.skeleton, SkelLSTM)
        return (refine or self.skeleton.post_word_alpha)(trace, tokens)

    def _skeleton_losses(
        self, batch: Batch, view: EncoderOutput, trace: DecoderOutput, marking: LossWeights
    ) -> Losses:
        return {"skeleton": self.skeleton.loss(trace.readout, trace.packing, marking)}

    def _attribute_loss(
        self,
        batch: Batch,
        view: EncoderOutput,
        trace: DecoderOutput,
        marking: LossWeights,
        refine: Refine | None,
    ) -> tuple[Tensor, int]:
        raise NotImplementedError

    @torch.no_grad()
    def _sample_inputs(
        self, view: EncoderOutput, image: Tensor, place: Tensor, targets: Tensor, share: float
    ) -> Tensor:
        """Scheduled sampling in two passes, which keeps the second one packed and parallel."""
        trace = self.follow(view, image, place, packing := PackedTokens.of(targets))
        chosen = (torch.rand(len(packing.row), device=self.device) < share).nonzero().squeeze(1)
        logits = self.skeleton.output(trace.readout[chosen]).float()
        logits[:, END] = -torch.inf
        torch.clear_autocast_cache()  # Weights that it cast here would get no gradient.
        return targets.index_put(
            (packing.row[chosen], packing.time[chosen]), NucleusSampler().draw(logits)
        )

    def _new_skeleton(self, words: int) -> SkelLSTM | ShowAndTellLSTM | Transformer:
        if self.config.sequence == "transformer":
            return Transformer(words, self.shape, self.config)
        if self.config.attention:
            return SkelLSTM(words, self.shape, self.config)
        return ShowAndTellLSTM(words, self.shape[1], self.config)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)


class SkeletonDecoder(Decoder):
    """Skeleton Key: a Skel-LSTM names things, and an Attr-LSTM describes each of its words."""

    def __init__(self, vocabularies: Vocabularies, shape: tuple[int, int], config: ModelConfig):
        super().__init__(vocabularies, shape, config)
        self.attributes = AttrLSTM(len(vocabularies["attributes"]), shape[1], config)

    def first_inputs(
        self, view: EncoderOutput, trace: DecoderOutput, tokens: Tensor, alpha: Tensor
    ) -> Tensor:
        """Eq. 5 for those tokens."""
        context = None
        if self.config.attention:
            # z_T is over the encoder's own features: the projection may have shed colour.
            context = weighted_sum(alpha, view.features, RowLayout.of(trace.image[tokens]))
        word = self.skeleton.embedding(trace.packing.targets[tokens])
        hidden = trace.hidden_at(tokens, self.config.attribute_state)
        return self.attributes.first_input(context, word, hidden)

    @torch.no_grad()
    def both_alphas(self, features: np.ndarray, skeleton: list[str]) -> np.ndarray:
        """Pre-word and post-word α along one image's skeleton, to look at -> [words, 2, L]."""
        assert isinstance(self.skeleton, SkelLSTM)
        words = self._tensor(np.array([self.vocabularies["skeleton"].encode(skeleton)]))
        first, tokens = words.new_zeros(1), torch.arange(len(skeleton), device=self.device)
        with autocast(self.device):
            trace = self.follow(self.look(features, 1), first, first, PackedTokens.of(ended(words)))
            both = trace.alpha[tokens], self.skeleton.post_word_alpha(trace, tokens)
        return torch.stack([alpha.float() for alpha in both], dim=1).cpu().numpy()

    def _attribute_loss(
        self,
        batch: Batch,
        view: EncoderOutput,
        trace: DecoderOutput,
        marking: LossWeights,
        refine: Refine | None,
    ) -> tuple[Tensor, int]:
        words = trace.packing
        tokens = (words.targets != END).nonzero().squeeze(1)
        first = self.first_inputs(view, trace, tokens, self.alpha(trace, tokens, refine))
        packing = PackedTokens.of(
            self._tensor(batch.attributes)[words.row[tokens], words.time[tokens]]
        )
        hidden = self.attributes(first, packing)
        return self.attributes.loss(hidden, packing, marking.of(words.row[tokens]))
