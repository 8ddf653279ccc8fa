"""The attribute pass of a ContextLSTM: one search through each sentence, around its skeleton."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.generation.beam_search import beam_search
from raycap.models.generation.config import PAD, GenerationConfig, SpecialTokens
from raycap.models.generation.sampling import NucleusSampler, sample
from raycap.models.generation.search import NEG_INF, SequenceModel, repeats, select_rows
from raycap.models.skeleton_key.vocabulary import END, START, UNKNOWN, Vocabulary
from raycap.models.skeleton_key.word_rules import WordRules, is_in

# END closes one word's attributes, so START, which is never written, closes the sentence.
_TOKENS = SpecialTokens(end=START, suppressed=(UNKNOWN,))
# Finite, as a skeleton may leave no way around a repeat.
_REPEAT_COST = 30.0
_WORDS_OF_HEADROOM = 8


@dataclass(frozen=True)
class _State:
    inner: Any
    slot: Tensor  # [rows] The skeleton word being described.
    stop: Tensor  # [rows] The slot after the sentence's last.
    caption: Tensor  # [rows, length] The merged caption so far, as ids.
    width: int = 1


class _AroundSkeletons:
    """A sequence model that ends when every skeleton word has had its turn."""

    def __init__(
        self, model: SequenceModel[Any], heads: Tensor, rules: WordRules, no_repeat: int
    ) -> None:
        self.model, self.heads, self.rules, self.no_repeat = model, heads, rules, no_repeat

    def step(self, state: _State, tokens: Tensor) -> tuple[Tensor, _State]:
        logits, inner = self.model.step(state.inner, tokens)
        written = torch.where(tokens == END, self._head(state), tokens)
        caption = torch.cat([state.caption, written[:, None]], dim=1)
        # `adjust` is given only tokens, so it finds the rest here.
        self._now = replace(state, inner=inner, slot=state.slot + (tokens == END), caption=caption)
        return logits, self._now

    def reorder(self, state: _State, groups: Tensor, parents: Tensor) -> _State:
        rows = state.slot, state.stop, state.caption
        slot, stop, caption = (select_rows(x, state.width, groups, parents) for x in rows)
        inner = self.model.reorder(state.inner, groups, parents)
        return _State(inner, slot, stop, caption, parents.shape[1])

    def adjust(self, log_p: Tensor, so_far: Tensor) -> None:
        """γ is added here and not by the search, which would add it to END too."""
        state = self._now
        is_earlier = (so_far == END).flip(1).cumsum(1).flip(1) > 0
        log_p[:, UNKNOWN + 1 :] += self.rules.gamma
        self.rules(log_p, so_far.masked_fill(is_earlier, PAD))
        if 0 < self.no_repeat <= state.caption.shape[1]:
            self._discourage_repeats(log_p, state)
        is_done = state.slot >= state.stop
        log_p.masked_fill_(is_done[:, None], NEG_INF)
        log_p[:, START] = torch.where(is_done, 0, NEG_INF)

    def _discourage_repeats(self, log_p: Tensor, state: _State) -> None:
        last, is_repeat = repeats(state.caption, self.no_repeat)
        is_attribute = is_in(last, range(UNKNOWN + 1, log_p.shape[1]))
        costs = -_REPEAT_COST * (is_repeat & is_attribute)
        log_p.scatter_add_(1, last.where(is_attribute, 0), costs)
        log_p[:, END] -= _REPEAT_COST * (is_repeat & (last == self._head(state)[:, None])).any(1)

    def _head(self, state: _State) -> Tensor:
        return self.heads[state.slot.clamp(max=len(self.heads) - 1)]


def around_skeletons(
    model: SequenceModel[Any],
    state: Any,
    skeletons: Sequence[list[str]],
    rules: WordRules,
    no_repeat: int,
) -> tuple[tuple[SequenceModel[Any], Any, Tensor], GenerationConfig]:
    """What a search starts from, and its limits."""
    heads = torch.tensor(_head_ids(skeletons, rules.vocabulary), device=rules.device)
    around = _AroundSkeletons(model, heads, rules, no_repeat)
    lengths = torch.tensor(list(map(len, skeletons)), device=rules.device)
    stop, first = lengths.cumsum(0), torch.full_like(lengths, START)
    start = around, _State(state, stop - lengths, stop, first[:, None][:, :0]), first
    longest = max(map(len, skeletons)) * (2 * rules.max_words + 1)
    headroom = max(rules.gamma, 0) * _WORDS_OF_HEADROOM
    return start, GenerationConfig(_TOKENS, 0, longest, adjust=around.adjust, headroom=headroom)


def search_attributes(
    model: SequenceModel[Any],
    state: Any,
    skeletons: Sequence[list[str]],
    rules: WordRules,
    settings: DecodeConfig,
) -> list[tuple[list[list[str]], float]]:
    """For each skeleton, the attributes of each of its words, and their score."""
    start, config = around_skeletons(model, state, skeletons, rules, settings.no_repeat)
    if sampler := NucleusSampler.of(settings):
        found = sample(*start, 1, config, sampler)
    else:
        found = beam_search(*start, settings.attribute_beam, config)
    rows = zip(found.sequences[:, 0].tolist(), found.scores[:, 0].tolist(), strict=True)
    return [(_phrases(ids, rules.vocabulary), score) for ids, score in rows]


def _head_ids(skeletons: Sequence[list[str]], vocabulary: Vocabulary) -> list[int]:
    """A word that is also an attribute has that id, and any other a new one."""
    ids = {word: index for index, word in enumerate(vocabulary.words, UNKNOWN + 1)}
    words = (word for skeleton in skeletons for word in skeleton)
    return [ids.setdefault(word, len(vocabulary) + len(ids)) for word in words]


def _phrases(ids: list[int], vocabulary: Vocabulary) -> list[list[str]]:
    ends = [place for place, token in enumerate(ids) if token == END]
    return [vocabulary.decode(ids[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
