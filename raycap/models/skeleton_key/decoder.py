"""A skeleton model and an attribute decoder, joined by Eq. 5 and trained by teacher forcing."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.generation.search import NucleusSampler
from raycap.models.outputs import Losses, Shape
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.cosines import WordCosines
from raycap.models.skeleton_key.equations import AttrLSTM, SkelLSTM, post_word_alpha
from raycap.models.skeleton_key.sequences import (
    Memory,
    PackedTokens,
    RowLayout,
    SkeletonWords,
    State,
    Trace,
    take,
)
from raycap.models.skeleton_key.vocabulary import END, Targets, Vocabularies

Refine = Callable[[SkelLSTM, Trace, np.ndarray], Tensor]  # As `post_word_alpha`.


@dataclass(frozen=True)
class TeacherForcingOptions:
    parts: Collection[str] = ("skeleton", "attributes")  # Whose losses are wanted.
    label_smoothing: float = 0.0
    scheduled_sampling: float = 0.0  # The share of the skeleton's inputs that are its own guesses.
    refine: Refine = post_word_alpha


class Decoder(nn.Module):
    """A flat decoder, the paper's baseline, has no `attributes`: every word is a skeleton word.

    A sentence is identified by its `image`, and by its `place` in a paragraph.
    """

    def __init__(
        self,
        vocabularies: Vocabularies,
        shape: Shape,
        config: SkeletonKeyConfig,
        skeleton_class: Callable[[int, Shape, SkeletonKeyConfig], Any] = SkelLSTM,
        attribute_class: type[AttrLSTM] = AttrLSTM,
    ) -> None:
        """Another `skeleton_class` needs SkelLSTM's `encode`, `start`, `step` and `forward`."""
        super().__init__()
        self.vocabularies, self.shape, self.config = vocabularies, shape, config
        self.post_word = False  # Whether Eq. 5 gets the α of Eq. 6, and not that of Eq. 1.
        self.skeleton = skeleton_class(len(vocabularies["skeleton"]), shape, config)
        if not config.is_flat:
            self.attributes = attribute_class(len(vocabularies["attributes"]), shape[1], config)
        if config.word_cosines:  # Not in the paper.
            self.skeleton.cosines = WordCosines(
                len(vocabularies["skeleton"]), shape[1], config.hidden
            )
            if not config.is_flat:
                tokens = len(vocabularies["attributes"])
                self.attributes.cosines = WordCosines(tokens, shape[1], config.attribute_hidden)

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
        # A paragraph takes one step more than it has sentences, in which it stops.
        memory = self.encode(features, sentences=int(targets.sentence.max()) + 2)
        weights = np.ones(len(targets.image), np.float32)
        if advantages is not None:
            weights = advantages[np.cumsum(targets.sentence == 0) - 1]
        return self.losses(memory, targets, weights, options)

    def losses(
        self, memory: Memory, targets: Targets, weights: np.ndarray, options: TeacherForcingOptions
    ) -> Losses:
        """`weights` has one for each sentence."""
        losses, smoothing = {}, options.label_smoothing
        packed = PackedTokens.of(targets.skeleton, targets.image, self.device)
        if options.scheduled_sampling and "skeleton" in options.parts:
            packed = self._with_guesses(memory, targets.sentence, packed, options)
        trace = self.teacher_force(memory, targets.sentence, packed)
        if "skeleton" in options.parts:
            losses["skeleton"] = self.skeleton.loss(
                trace.readout, memory, packed.image, packed.targets, weights[packed.row], smoothing
            )
        if "attributes" in options.parts and not self.config.is_flat:
            tokens = packed.index[self.vocabularies["skeleton"].ends_word(targets.skeleton)]
            alpha = self.alpha(trace, tokens, options.refine)
            words = self.skeleton_words(trace, tokens, alpha)
            readout, wanted, word = self.attributes(words, targets.attributes)
            row = packed.row[tokens][word]
            losses["attributes"] = self.attributes.loss(
                readout, memory, targets.image[row], wanted, weights[row], smoothing
            )
        return losses

    def encode(self, features: np.ndarray | Tensor, sentences: int) -> Memory:
        features = to_device(features, self.device).to(self.skeleton.output.weight.dtype)
        # Encoders differ widely in scale; this lets one learning rate serve them all.
        return self.skeleton.encode(F.layer_norm(features, features.shape[-1:]))

    def start(self, memory: Memory, image: np.ndarray, place: np.ndarray) -> State:
        """The skeleton model's state before the first word of each of those sentences."""
        return self.skeleton.start(memory, RowLayout.of(image, len(memory.values), self.device))

    def teacher_force(self, memory: Memory, place: np.ndarray, packed: PackedTokens) -> Trace:
        state = self.start(memory, packed.image[: packed.sizes[0]], place[packed.order])
        return self.skeleton(state, packed)

    def read(
        self, memory: Memory, image: np.ndarray, place: np.ndarray, skeletons: np.ndarray
    ) -> tuple[Trace, np.ndarray]:
        """Teacher forcing on a search's output -> the trace, and its last token of each word."""
        targets = np.pad(skeletons, ((0, 0), (0, 1)), constant_values=PAD)
        targets[np.arange(len(targets)), (skeletons != PAD).sum(1)] = END
        packed = PackedTokens.of(targets, image, self.device)
        is_word = self.vocabularies["skeleton"].ends_word(targets)
        return self.teacher_force(memory, place, packed), packed.index[is_word]

    def alpha(self, trace: Trace, tokens: np.ndarray, refine: Refine = post_word_alpha) -> Tensor:
        """The attention for those tokens that Eq. 5 is given -> [tokens, L]."""
        return refine(self.skeleton, trace, tokens) if self.post_word else take(trace.alpha, tokens)

    def skeleton_words(self, trace: Trace, tokens: np.ndarray, alpha: Tensor) -> SkeletonWords:
        """Eq. 5 for each word of the trace. `tokens` are the words' last, in reading order."""
        packed, memory, row = trace.packed, trace.memory, trace.packed.row[tokens]
        match self.config.attribute_state:
            case "previous":
                hidden = take(trace.hidden_before, tokens)
            case "current":
                hidden = take(trace.hidden, tokens)
            case "final":
                hidden = take(trace.hidden, packed.index.max(1)[row])
        # z_T is over the encoder's features, and not v_ij: a projection may have lost the colours.
        grid = memory.features[:, : alpha.shape[1]]
        layout = RowLayout.of(packed.image[tokens], len(grid), self.device)
        word = self.skeleton.embedding(take(packed.targets, tokens))
        first_inputs = self.attributes.first_input(alpha, grid, layout, word, hidden)
        lengths = np.bincount(row, minlength=len(packed.index))
        # Tuning keeps these for all its images, so they hold no features that go unused.
        values = memory.values if self.config.attribute_context else grid.new_empty(len(grid), 0)
        image = packed.image[packed.index[:, 0]]
        return SkeletonWords(first_inputs, lengths, image, values, memory.embeddings.clone())

    @torch.no_grad()
    def _with_guesses(
        self,
        memory: Memory,
        place: np.ndarray,
        packed: PackedTokens,
        options: TeacherForcingOptions,
    ) -> PackedTokens:
        """Scheduled sampling in two passes, which keeps the second one packed and parallel."""
        trace = self.teacher_force(memory, place, packed)
        is_drawn = torch.rand(len(packed.row)).numpy() < options.scheduled_sampling
        replaced = np.flatnonzero(is_drawn & (packed.time > 0))
        before = packed.index[packed.row[replaced], packed.time[replaced] - 1]
        readout = take(trace.readout, before)
        logits = self.skeleton.logits(readout, memory, packed.image[before]).float()
        logits[:, END].fill_(-torch.inf)
        torch.clear_autocast_cache()  # Weights that it cast here would get no gradient.
        guesses = NucleusSampler().draw(logits)
        inputs = packed.inputs.index_copy(0, to_device(replaced, self.device), guesses)
        return replace(packed, inputs=inputs)
