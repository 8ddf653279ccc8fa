"""The flat and skeleton decoders: sequence models composed into a loss."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.devices import to_device
from raycap.models.generation.sampling import NucleusSampler
from raycap.models.outputs import Losses, Shape
from raycap.models.skeleton_key.attention import RowLayout, weighted_sum
from raycap.models.skeleton_key.attr_lstm import AttrLSTM
from raycap.models.skeleton_key.collator import Targets
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.context_lstm import ContextLSTM
from raycap.models.skeleton_key.output import LossWeights
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens
from raycap.models.skeleton_key.show_and_tell import ShowAndTellLSTM
from raycap.models.skeleton_key.skel_lstm import SkelLSTM
from raycap.models.skeleton_key.topic_lstm import Topics
from raycap.models.skeleton_key.transformer import Transformer
from raycap.models.skeleton_key.vocabulary import END, Vocabularies
from raycap.models.skeleton_key.word_rules import ends_word

# Gives Eq. 6 for some tokens of a pass, as SkelLSTM.post_word_alpha does.
Refine = Callable[[DecoderOutput, Tensor], Tensor]


@dataclass(frozen=True)
class TeacherForcingOptions:
    parts: Collection[str] = ("skeleton", "attributes")  # Whose losses are wanted.
    label_smoothing: float = 0.0
    scheduled_sampling: float = 0.0  # The share of the skeleton's inputs that are its own guesses.
    refine: Refine | None = None  # A faster Eq. 6.


@dataclass(frozen=True)
class EncoderOutput:
    features: Tensor  # [images, L, D], layer-normalised
    memory: Any  # What `skeleton.encode` makes of them: projected features and attention keys.
    topics: Topics | None = None

    @property
    def values(self) -> Tensor:
        """v_ij, as in DecoderOutput."""
        return self.memory if isinstance(self.memory, Tensor) else self.memory.values


class TrainingPass(NamedTuple):
    targets: Targets
    encoded: EncoderOutput
    output: DecoderOutput
    weights: LossWeights


class Decoder(nn.Module):
    """The flat decoder, the paper's baseline: every word is a skeleton word.

    A sentence is identified by its `image`, and by its `place` in a paragraph.
    """

    def __init__(self, vocabularies: Vocabularies, shape: Shape, config: SkeletonKeyConfig):
        super().__init__()
        self.vocabularies, self.shape, self.config = vocabularies, shape, config
        self.skeleton = self._new_skeleton(len(vocabularies["skeleton"]))
        self.post_word = False

    @property
    def device(self) -> torch.device:
        return self.skeleton.output.weight.device

    def forward(
        self,
        features: np.ndarray | Tensor,
        targets: Targets,
        advantages: np.ndarray | None = None,
        options: TeacherForcingOptions = TeacherForcingOptions(),
    ) -> Losses:
        """The teacher-forced loss of each part. `advantages` has a weight for each text."""
        encoded = self.encode(features, int(targets.sentence.max()) + 2)
        image, place, words = map(self._tensor, (targets.image, targets.sentence, targets.skeleton))
        fed, scale = None, None
        if options.scheduled_sampling and "skeleton" in options.parts:
            fed = self._sample_inputs(encoded, image, place, words, options.scheduled_sampling)
        output = self.teacher_force(encoded, image, place, PackedTokens.of(words, fed))
        if advantages is not None:
            scale = self._tensor(advantages[np.cumsum(targets.sentence == 0) - 1])
        weights = LossWeights(options.label_smoothing, scale)
        return self._losses(TrainingPass(targets, encoded, output, weights), options)

    def encode(self, features: np.ndarray | Tensor, sentences: int) -> EncoderOutput:
        values = to_device(features, self.device).to(self.skeleton.output.weight.dtype)
        # Encoders differ widely in scale; this lets one learning rate serve them all.
        values = F.layer_norm(values, values.shape[-1:])
        return EncoderOutput(values, self.skeleton.encode(values))

    def start(self, encoded: EncoderOutput, image: Tensor, place: Tensor) -> Any:
        """The state before those sentences' first words. Here there is one for each image."""
        return self.skeleton.start(encoded.memory)

    def teacher_force(
        self, encoded: EncoderOutput, image: Tensor, place: Tensor, packed: PackedTokens
    ) -> DecoderOutput:
        return self.skeleton(encoded.memory, image, packed)

    def word_tokens(self, packed: PackedTokens) -> Tensor:
        """The last token of each word, in reading order."""
        tokens = packed.row.argsort(stable=True)
        return tokens[ends_word(packed.targets[tokens], self.vocabularies["skeleton"])]

    def alpha(self, output: DecoderOutput, tokens: Tensor, refine: Refine | None = None) -> Tensor:
        if not self.post_word:
            return output.alpha[tokens]
        assert isinstance(self.skeleton, SkelLSTM)
        return (refine or self.skeleton.post_word_alpha)(output, tokens)

    def _losses(self, done: TrainingPass, options: TeacherForcingOptions) -> Losses:
        if "skeleton" not in options.parts:
            return {}
        return {
            "skeleton": self.skeleton.loss(done.output.readout, done.output.packed, done.weights)
        }

    @torch.no_grad()
    def _sample_inputs(
        self, encoded: EncoderOutput, image: Tensor, place: Tensor, targets: Tensor, share: float
    ) -> Tensor:
        """Scheduled sampling in two passes, which keeps the second one packed and parallel."""
        output = self.teacher_force(encoded, image, place, packed := PackedTokens.of(targets))
        chosen = (torch.rand(len(packed.row), device=self.device) < share).nonzero().squeeze(1)
        logits = self.skeleton.output(output.readout[chosen]).float()
        logits[:, END] = -torch.inf
        torch.clear_autocast_cache()  # Weights that it cast here would get no gradient.
        places = packed.row[chosen], packed.time[chosen]
        return targets.index_put(places, NucleusSampler().draw(logits))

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

    def __init__(self, vocabularies: Vocabularies, shape: Shape, config: SkeletonKeyConfig):
        super().__init__(vocabularies, shape, config)
        kind = ContextLSTM if config.attribute_context else AttrLSTM
        self.attributes = kind(len(vocabularies["attributes"]), shape[1], config)

    def first_inputs(
        self, encoded: EncoderOutput, output: DecoderOutput, tokens: Tensor, alpha: Tensor
    ) -> Tensor:
        """Eq. 5 for those tokens."""
        context = None
        if self.config.attention:
            # z_T is over the encoder's own features: the projection may have lost the colours.
            grid = encoded.features[:, : alpha.shape[1]]
            context = weighted_sum(alpha, grid, RowLayout.of(output.image[tokens]))
        word = self.skeleton.embedding(output.packed.targets[tokens])
        hidden = output.hidden_at(tokens, self.config.attribute_state)
        return self.attributes.first_input(context, word, hidden)

    def _losses(self, done: TrainingPass, options: TeacherForcingOptions) -> Losses:
        targets, encoded, output, weights = done
        losses = super()._losses(done, options)
        if "attributes" not in options.parts:
            return losses
        tokens = self.word_tokens(output.packed)
        if not isinstance(self.attributes, ContextLSTM):
            tokens = tokens.sort().values  # The order in which stored runs drew their dropout.
        rows, times = output.packed.row[tokens], output.packed.time[tokens]
        alpha = self.alpha(output, tokens, options.refine)
        first = self.first_inputs(encoded, output, tokens, alpha)
        attributes = self._tensor(targets.attributes)[rows, times]
        if isinstance(self.attributes, ContextLSTM):
            lengths = rows.bincount(minlength=len(targets.image))
            context = self.attributes.context(first, lengths, output.values)
            image = self._tensor(targets.image)
            hidden, packed = self.attributes.read(context, attributes, lengths, image)
        else:
            packed, weights = PackedTokens.of(attributes), weights.of(rows)
            hidden = self.attributes(first, packed)
        return losses | {"attributes": self.attributes.loss(hidden, packed, weights)}
