"""What a search must know of words, as it sees only tokens."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from raycap.models.generation.config import PAD, GenerationConfig
from raycap.models.generation.search import NEG_INF
from raycap.models.skeleton_key.vocabulary import END, SPECIAL_TOKENS, UNKNOWN, Vocabulary
from raycap.text.word_counts import FUNCTION_WORDS


def is_in(tokens: Tensor, ids: range) -> Tensor:
    return (tokens >= ids.start) & (tokens < ids.stop)


def ends_word(tokens: Tensor, vocabulary: Vocabulary) -> Tensor:
    """True for a whole word, and for the second token of a rare one."""
    return (tokens != PAD) & (tokens != END) & ~is_in(tokens, vocabulary.rows)


def _forbid(log_p: Tensor, rows: Tensor) -> None:
    """A CPU adds whole vectors, and would apply a mask one number at a time."""
    log_p.add_(torch.where(rows, NEG_INF, 0.0))


@dataclass(frozen=True)
class WordRules:
    """γ and the limit count words, a rare word is finished, and a repeated word costs."""

    vocabulary: Vocabulary
    gamma: float
    max_words: int
    repeat_penalty: float
    device: torch.device

    def generation_config(self, min_length: int, no_repeat: int) -> GenerationConfig:
        tokens = self.max_words * (2 if self.vocabulary.rare else 1)
        adjust = self if self.vocabulary.rare or self.repeat_penalty else None
        return GenerationConfig(SPECIAL_TOKENS, self.gamma, tokens, min_length, no_repeat, adjust)

    def __call__(self, log_p: Tensor, so_far: Tensor) -> None:
        """Change log_p [rows, V] in place. so_far [rows, length] is padded on the left or right."""
        rows, columns = self.vocabulary.rows, self.vocabulary.columns
        if self.repeat_penalty:
            seen = so_far.clamp(min=0)
            cost = self._is_content[seen] * (self.repeat_penalty + max(self.gamma, 0))
            log_p.scatter_(1, seen, log_p.gather(1, seen) - cost)
        if so_far.shape[1] >= self.max_words:
            is_full = ends_word(so_far, self.vocabulary).sum(1, keepdim=True) >= self.max_words
            _forbid(log_p[:, UNKNOWN + 1 :], is_full)
        if rows:
            in_word = is_in(so_far[:, -1:], rows).any(1, keepdim=True)
            log_p[:, rows.start : rows.stop] -= self.gamma
            _forbid(log_p[:, : columns.start], in_word)
            _forbid(log_p[:, columns.start :], ~in_word)

    @cached_property
    def _is_content(self) -> Tensor:
        words = [word not in FUNCTION_WORDS for word in self.vocabulary.words]
        pieces = len(self.vocabulary) - self.vocabulary.rows.start
        return torch.tensor([False] * (UNKNOWN + 1) + words + [False] * pieces, device=self.device)
