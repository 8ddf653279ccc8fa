"""The settings of a search. This file needs no torch, so that collators can share its tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PAD = -1


@dataclass(frozen=True)
class SpecialTokens:
    """The ids that a family's tokeniser gives to its special tokens."""

    end: int
    suppressed: tuple[int, ...] = ()  # Never generated.


@dataclass(frozen=True)
class GenerationConfig:
    """The callables get `so_far` [rows, length], the tokens that each row has written."""

    tokens: SpecialTokens
    gamma: float  # The length bonus of every token but the end token.
    max_length: int  # Without the end token.
    min_length: int = 0
    no_repeat: int = 0  # No n-gram of this size occurs twice.
    # bonus(so_far) -> [V] or [rows, V], for a family whose tokens do not all earn the same γ.
    bonus: Callable[[Any], Any] | None = None
    # rules(log_p, so_far, groups) changes log_p [rows, V] in place, before the bonus is added.
    # groups [rows] says which row of the search's first state each row continues.
    rules: Callable[[Any, Any, Any], None] | None = None
    # The bonus that a sequence is taken to have ahead of it. None: γ for each remaining token.
    headroom: float | None = None

    def bonus_ahead(self, length: int) -> float:
        """The most that a sequence of that length can still gain, which lets a search stop."""
        if self.headroom is not None:
            return self.headroom
        return max(self.gamma, 0) * (self.max_length - length)
