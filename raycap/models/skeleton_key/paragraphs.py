"""Paragraph decoders: the H-LSTM, with the flat or the skeleton decoder as its word level.

All sentences of a batch train and decode together, as if each were a caption of its image.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.models.outputs import Losses
from raycap.models.skeleton_key import decoders
from raycap.models.skeleton_key.decoders import EncoderOutput, TeacherForcingOptions, TrainingPass
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens
from raycap.models.skeleton_key.skel_lstm import AttentionMemory, SkelState
from raycap.models.skeleton_key.topic_lstm import WordLSTM


class ParagraphDecoder(decoders.Decoder):
    """The paper's H-LSTM."""

    skeleton: WordLSTM

    def encode(self, features: np.ndarray | Tensor, sentences: int) -> EncoderOutput:
        encoded = super().encode(features, sentences)
        return replace(encoded, topics=self.skeleton.topics(encoded.memory.values, sentences))

    def start(self, encoded: EncoderOutput, image: Tensor, place: Tensor) -> SkelState:
        assert encoded.topics
        memory = AttentionMemory(encoded.memory.values[image], encoded.memory.keys[image])
        return SkelState(memory, *self.skeleton.first_state(encoded.topics.vectors[image, place]))

    def teacher_force(
        self, encoded: EncoderOutput, image: Tensor, place: Tensor, packed: PackedTokens
    ) -> DecoderOutput:
        assert encoded.topics
        topics = encoded.topics.vectors[image, place]
        return self.skeleton.unroll(encoded.memory, image, packed, topics)

    def _new_skeleton(self, words: int) -> WordLSTM:
        return WordLSTM(words, self.shape, self.config)

    def _losses(self, done: TrainingPass, options: TeacherForcingOptions) -> Losses:
        targets, encoded, _, weights = done
        if "skeleton" not in options.parts:
            return super()._losses(done, options)
        assert encoded.topics
        image, place = self._tensor(targets.image), self._tensor(targets.sentence)
        # Eq. 9: g_t is 1 for each sentence, and 0 after a paragraph's last.
        last = self._tensor(np.flatnonzero(np.append(targets.sentence[1:], 0) == 0))
        stop = encoded.topics.stop
        logits = torch.cat([-stop[image, place], stop[image[last], place[last] + 1]])
        rows = torch.cat([torch.arange(len(image), device=self.device), last])
        topics = weights.total(-F.logsigmoid(logits), rows)
        return {"topics": topics} | super()._losses(done, options)


class SkeletonParagraphDecoder(ParagraphDecoder, decoders.SkeletonDecoder):
    """Three dials: the number of sentences, the objects in each, and their detail."""
