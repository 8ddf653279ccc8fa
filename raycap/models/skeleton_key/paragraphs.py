"""Paragraphs by the H-LSTM of Sketchy Scene Captioning (section 4.2).

A topic LSTM takes a step for each sentence, and gives the word LSTM its first state. All
sentences of a batch then train and decode together, as if each were a caption of its image.
"SSC" marks that paper's equation numbers, which are not Skeleton Key's.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raycap.config import DecodeConfig
from raycap.models.devices import to_device
from raycap.models.generation.config import PAD
from raycap.models.generation.search import SearchOutput, beam_search
from raycap.models.outputs import Hypothesis, Losses, Shape, best_first
from raycap.models.skeleton_key.config import SkeletonKeyConfig
from raycap.models.skeleton_key.decoder import Decoder, TeacherForcingOptions
from raycap.models.skeleton_key.ensemble import Sentences
from raycap.models.skeleton_key.equations import SkelLSTM, SoftAttention, context_vector, lstm_cell
from raycap.models.skeleton_key.generator import Generator, Skeletons
from raycap.models.skeleton_key.sequences import Memory, RowLayout, State
from raycap.models.skeleton_key.vocabulary import Targets
from raycap.text.decompose import Decomposition

# In place of a repeat, a sentence must be a tenth as likely. Less likely ones are mostly false.
_SECOND_CHOICE_MARGIN = math.log(10)
_LENGTH_STEP = 20  # Characters. Under a limit, paragraphs of about one length compete.


class Topics(NamedTuple):
    vectors: Tensor  # [images, steps, H + D] h_t^T and z_t^T
    alpha: Tensor  # [images, steps, L]
    stop: Tensor  # [images, steps] The logit of g_t = 0: that there is no sentence t.


class TopicLSTM(nn.Module):
    """It never sees the words, so one pass serves all paragraphs of an image."""

    def __init__(self, channels: int, config: SkeletonKeyConfig) -> None:
        super().__init__()
        assert config.attention
        self.initial = nn.Linear(channels, 2 * config.hidden)
        self.attention = SoftAttention(channels, config.hidden, config.attention)
        # The gates' terms for g_0, the starting signal, and for g_t = 1.
        self.signal_gates = nn.Parameter(torch.zeros(2, 4 * config.hidden))
        self.gates = nn.Linear(config.hidden + channels, 4 * config.hidden, bias=False)
        self.dropout = nn.Dropout(config.dropout)
        self.stop = nn.Linear(config.hidden, 1)

    def forward(self, values: Tensor, steps: int) -> Topics:
        hidden, cell = self.initial(values.mean(1)).tanh().chunk(2, dim=-1)  # SSC Eqs. 1 and 6
        layout = RowLayout.of(np.arange(len(values)), len(values), values.device)
        keys, by_step = self.attention.keys(values), []
        for step in range(steps):
            alpha = self.attention(keys, hidden, layout)  # SSC Eqs. 3 and 4
            context = context_vector(alpha, values, layout)  # SSC Eq. 5
            gates = self.gates(torch.cat([hidden, context], dim=1))
            hidden, cell = lstm_cell(gates + self.signal_gates[min(step, 1)], cell)
            stop = self.stop(self.dropout(hidden)).squeeze(1)
            by_step.append((torch.cat([hidden, context], dim=1), alpha, stop))
        return Topics(*(torch.stack(column, dim=1) for column in zip(*by_step, strict=True)))


class WordLSTM(SkelLSTM):
    """The Skel-LSTM, whose first state comes from a topic vector."""

    def __init__(self, words: int, shape: Shape, config: SkeletonKeyConfig) -> None:
        super().__init__(words, shape, config)
        self.initial = nn.Linear(config.hidden + self.channels, 2 * config.hidden)
        self.topics = TopicLSTM(self.channels, config)


class ParagraphDecoder(Decoder):
    def encode(self, features: np.ndarray | Tensor, sentences: int) -> Memory:
        memory = super().encode(features, sentences)
        return replace(memory, topics=self.skeleton.topics(memory.values, sentences))

    def start(self, memory: Memory, image: np.ndarray, place: np.ndarray) -> State:
        layout = RowLayout.of(image, len(memory.values), self.device)
        topics = memory.topics.vectors[layout.image, to_device(place, self.device)]
        return State(memory, layout, self.skeleton.initial(topics).tanh().chunk(2, dim=-1))

    def losses(
        self, memory: Memory, targets: Targets, weights: np.ndarray, options: TeacherForcingOptions
    ) -> Losses:
        losses = super().losses(memory, targets, weights, options)
        if "skeleton" not in options.parts:
            return losses
        # SSC Eq. 9: g_t is 1 for each sentence, and 0 after a paragraph's last.
        image, place = to_device(np.stack([targets.image, targets.sentence]), self.device)
        is_last = np.append(targets.sentence[1:], 0) == 0
        last, stop = to_device(np.flatnonzero(is_last), self.device), memory.topics.stop
        logits = torch.cat([-stop[image, place], stop[image[last], place[last] + 1]])
        scale = to_device(np.concatenate([weights, weights[is_last]]), self.device)
        return {"topics": (-(F.logsigmoid(logits) * scale).sum(), len(logits))} | losses


@dataclass(frozen=True)
class Paragraphs(Sentences):
    """The sentences of some paragraphs, in reading order."""

    attention: np.ndarray  # [sentences, L] The topic LSTM's α.
    lengths: list[list[int]]  # For each image: the sentences of its paragraph, or of each sample.

    def with_full_stop(self, sentence: int, caption: Hypothesis) -> Hypothesis:
        """A full stop is a skeleton word, whose attention is the topic LSTM's for its sentence."""
        return replace(caption, attention=np.vstack([caption.attention, self.attention[sentence]]))


class ParagraphGenerator(Generator):
    def plan(self, memories: list[Memory], settings: DecodeConfig, count: int) -> Paragraphs:
        """A paragraph ends where the probability of stopping passes the threshold."""
        stop = torch.stack([x.topics.stop.float().sigmoid() for x in memories]).mean(0)
        threshold = torch.tensor(settings.stop_threshold, device=self.device)
        if settings.top_p:
            # At a stop_threshold of 0.5 this stops with the model's own probability.
            noise = torch.rand(len(stop), count, stop.shape[1], device=self.device).logit(1e-7)
            threshold = (settings.temperature * noise + threshold.logit()).sigmoid()
        stops = (stop[:, None] > threshold).cpu().numpy()  # [images, paragraphs, steps]
        stops[:, :, 0] = False
        is_written = stops.cumsum(2) == 0
        image, place = is_written.any(1).nonzero()
        attention = memories[0].topics.alpha.float().cpu().numpy()[image, place]
        return Paragraphs(image, place, attention, is_written.sum(2).tolist())

    def search_skeletons(
        self, memories: list[Memory], sentences: Sentences, settings: DecodeConfig, keep: int
    ) -> SearchOutput:
        """Search for all at once. One that repeats an earlier one searches again, without it."""
        found = super().search_skeletons(memories, sentences, settings, keep)
        if settings.top_p:
            return found
        image, place = to_device(np.stack([sentences.image, sentences.place]), self.device)
        best, most = found.sequences[:, 0], int(sentences.place.max()) + 1
        written = best.new_full((len(memories[0].values), most, best.shape[1]), PAD)
        is_earlier = torch.arange(most, device=self.device) < place[:, None]
        may_change = torch.ones_like(image, dtype=torch.bool)
        beam, config = max(settings.skeleton_beam, keep), self.skeleton_config(settings)
        # Each round settles at least the first repeat of every paragraph.
        for _ in range(most - 1):
            written[image, place] = best
            is_repeat = ((written[image] == best[:, None]).all(-1) & is_earlier).any(1)
            rows = (is_repeat & may_change).nonzero().squeeze(1)
            if not len(rows):
                break
            start = self.decoders.start_skeletons(memories, sentences[rows.cpu().numpy()])
            again = beam_search(*start, beam, config, keep, excluded=written[image[rows]])
            is_likely = again.scores[:, 0] > found.scores[rows, 0] - _SECOND_CHOICE_MARGIN
            found.sequences[rows[is_likely]] = again.sequences[is_likely]
            found.scores[rows[is_likely]] = again.scores[is_likely]
            may_change[rows[~is_likely]] = False
        return found

    def attribute_pass(
        self, skeletons: Skeletons, settings: DecodeConfig, count: int = 1
    ) -> list[list[Hypothesis]]:
        plan = cast(Paragraphs, skeletons.sentences)
        by_image: list[list[list[Hypothesis]]] = [[] for _ in plan.lengths]
        for sentence, captions in enumerate(self.fuse(skeletons, settings)):
            closed = [plan.with_full_stop(sentence, caption) for caption in captions]
            by_image[plan.image[sentence]].append(closed)
        paragraphs = []
        for sentences, lengths in zip(by_image, plan.lengths, strict=True):
            if settings.top_p:  # Paragraph n has each sentence's nth sample, even if it repeats.
                drawn = [[x[n] for x in sentences[:length]] for n, length in enumerate(lengths)]
                paragraphs.append(list(map(joined, drawn)))
            else:
                options = [[Passage((x,), x.score) for x in captions] for captions in sentences]
                best = best_paragraphs(options, count)
                paragraphs.append(best_first([joined(x.sentences) for x in best]))
        return paragraphs


@dataclass(frozen=True)
class Passage:
    """Consecutive sentences. `length` and `required` matter only under constraints."""

    sentences: tuple[Hypothesis, ...] = ()
    rank: float = 0.0
    length: int = 0  # In characters.
    required: frozenset[str] = frozenset()  # The required phrases that it holds.

    def __add__(self, other: "Passage") -> "Passage":
        return Passage(
            self.sentences + other.sentences,
            self.rank + other.rank,
            self.length + other.length,
            self.required | other.required,
        )


def best_paragraphs(
    options: Sequence[list[Passage]],
    count: int,
    max_length: int | None = None,
    omission_cost: float | None = None,
) -> list[Passage]:
    """Beam search over the options for each sentence in turn, with no sentence twice.

    A sentence that can only repeat is left out. With an `omission_cost`, any but the first may be.
    The `count` best are kept for each length and each set of required phrases, best first.
    """
    beams = [Passage()]
    for place, choices in enumerate(options):
        longer = []
        for beam in beams:
            said = {sentence.parts.text() for sentence in beam.sentences}
            fresh = [x for x in choices if x.sentences[0].parts.text() not in said]
            if place and (omission_cost or not fresh):
                longer.append(replace(beam, rank=beam.rank - (omission_cost or 0)))
            longer += [beam + x for x in fresh]
        beams, kept = [], Counter[object]()
        for beam in sorted(longer, key=lambda beam: -beam.rank):
            kind = beam.required, beam.length // _LENGTH_STEP if max_length else 0
            if beam.length <= (max_length or math.inf) and kept[kind] < count:
                kept[kind] += 1
                beams.append(beam)
    return beams


def joined(sentences: Sequence[Hypothesis]) -> Hypothesis:
    return Hypothesis(
        Decomposition.paragraph(sentence.parts for sentence in sentences),
        sum(sentence.score for sentence in sentences),
        np.concatenate([sentence.attention for sentence in sentences]),
    )
