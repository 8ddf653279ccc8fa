"""Paragraph decoders: the H-LSTM, with the flat or the skeleton decoder as its word level.

All sentences of a batch train and decode together, as if each were a caption of its image.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.data.loader.batches import Batch
from raycap.models.skeleton_key.decoders import Decoder, EncoderOutput, Losses, SkeletonDecoder
from raycap.models.skeleton_key.output import LossWeights
from raycap.models.skeleton_key.sequence import DecoderOutput, PackedTokens
from raycap.models.skeleton_key.skel_lstm import AttentionMemory
from raycap.models.skeleton_key.topic_lstm import TopicCondition, WordLSTM


class ParagraphDecoder(Decoder):
    """The paper's H-LSTM."""

    skeleton: WordLSTM

    def terms(self, parts: Collection[str]) -> list[str]:
        return ["topics"] * ("skeleton" in parts) + super().terms(parts)

    def look(self, features: np.ndarray | Tensor, sentences: int) -> EncoderOutput:
        view = super().look(features, sentences)
        return replace(view, topics=self.skeleton.topics(view.memory.values, sentences))

    def condition(self, view: EncoderOutput, image: Tensor, place: Tensor) -> TopicCondition:
        assert view.topics
        memory = AttentionMemory(view.memory.values[image], view.memory.keys[image])
        return TopicCondition(memory, view.topics.vectors[image, place])

    def follow(
        self, view: EncoderOutput, image: Tensor, place: Tensor, packing: PackedTokens
    ) -> DecoderOutput:
        assert view.topics
        return self.skeleton.unroll(view.memory, image, packing, view.topics.vectors[image, place])

    def _new_skeleton(self, words: int) -> WordLSTM:
        return WordLSTM(words, self.shape, self.config)

    def _skeleton_losses(
        self, batch: Batch, view: EncoderOutput, trace: DecoderOutput, marking: LossWeights
    ) -> Losses:
        assert view.topics
        image, place = self._tensor(batch.image), self._tensor(batch.sentence)
        # Eq. 9: g_t is 1 for each sentence, and 0 after a paragraph's last.
        last = self._tensor(np.flatnonzero(np.append(batch.sentence[1:], 0) == 0))
        stop = view.topics.stop
        right = torch.cat([-stop[image, place], stop[image[last], place[last] + 1]])
        rows = torch.cat([torch.arange(len(image), device=self.device), last])
        topics = marking.total(-F.logsigmoid(right), rows)
        return {"topics": topics} | super()._skeleton_losses(batch, view, trace, marking)


class SkeletonParagraphDecoder(ParagraphDecoder, SkeletonDecoder):
    """Three dials: the number of sentences, the objects in each, and their detail."""
