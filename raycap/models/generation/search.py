"""What all searches share: the model that they drive, and how they score its next tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from raycap.models.generation.config import PAD, GenerationConfig

State = TypeVar("State")
NEG_INF = -torch.inf
# Dropping finished groups makes the host wait for a GPU, so there it is done only now and then.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 4}


class SequenceModel(Protocol[State]):
    """A state has rows in groups of equal width: one group a sequence, one row a hypothesis."""

    def step(self, state: State, tokens: Tensor, /) -> tuple[Tensor, State]:
        """Feed each row its last token [rows]; return logits [rows, V] for the next."""

    def reorder(self, state: State, groups: Tensor, parents: Tensor, /) -> State:
        """Keep `groups` [G], with new rows copied from their rows `parents` [G, width]."""


@dataclass(frozen=True)
class _Ensemble:
    """Its distribution over tokens is the mean of its members'."""

    members: Sequence[SequenceModel[Any]]

    def step(self, states: list[Any], tokens: Tensor) -> tuple[Tensor, list[Any]]:
        steps = [m.step(state, tokens) for m, state in zip(self.members, states, strict=True)]
        log_p = torch.stack([logits.float().log_softmax(-1) for logits, _ in steps])
        return log_p.logsumexp(0) - math.log(len(steps)), [state for _, state in steps]

    def reorder(self, states: list[Any], groups: Tensor, parents: Tensor) -> list[Any]:
        return [m.reorder(x, groups, parents) for m, x in zip(self.members, states, strict=True)]


def ensemble_of(models: Sequence[SequenceModel[Any]], states: list[Any]) -> tuple[Any, Any]:
    """One model and its state. The members must share a vocabulary, and their states the rows."""
    return (models[0], states[0]) if len(models) == 1 else (_Ensemble(models), states)


@dataclass(frozen=True)
class SearchOutput:
    """Up to n sequences for each group. A slot that stayed empty scores NEG_INF."""

    sequences: Tensor  # [rows, n, max_length], padded with PAD, without the end token.
    scores: Tensor  # [rows, n] log P + γ · length

    @classmethod
    def empty(cls, rows: int, n: int, config: GenerationConfig, device: torch.device) -> Self:
        sequences = torch.full((rows, n, config.max_length), PAD, device=device)
        return cls(sequences, torch.full((rows, n), NEG_INF, device=device))


def score_tokens(
    logits: Tensor, so_far: Tensor, groups: Tensor, config: GenerationConfig
) -> Tensor:
    """The logits processor of every search: what each next token adds to a sequence's score.

    That is its log-probability plus the length bonus γ, with no renormalising (Skeleton Key,
    Eq. 7). logits [rows, V], so_far [rows, length], groups [rows] -> [rows, V].
    """
    log_p = logits.float().log_softmax(-1)
    if config.rules:
        config.rules(log_p, so_far, groups)
    if config.bonus:
        bonus = config.bonus(so_far)
    else:
        bonus = log_p.new_full(log_p.shape[1:], config.gamma)
        bonus[config.tokens.end].fill_(0)
    return log_p.add_(bonus)


def suppress_tokens(scores: Tensor, so_far: Tensor, config: GenerationConfig) -> None:
    """Mask in `scores` [rows, V] the tokens that the model may not choose after `so_far`."""
    for token in config.tokens.suppressed:
        scores[:, token].fill_(NEG_INF)
    if so_far.shape[1] < config.min_length:
        scores[:, config.tokens.end].fill_(NEG_INF)
    if 0 < config.no_repeat <= so_far.shape[1]:
        last, is_repeat = repeats(so_far, config.no_repeat)
        masks = torch.where(is_repeat & (last != PAD), NEG_INF, 0).to(scores.dtype)
        scores.scatter_add_(1, last.clamp(min=0), masks)


def repeats(so_far: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The last token of each n-gram so far, and whether writing it next would repeat the n-gram."""
    ngrams = so_far.unfold(1, size, 1)
    tail = so_far[:, None, so_far.shape[1] - size + 1 :]
    return ngrams[..., -1], (ngrams[..., :-1] == tail).all(-1)


def may_drop(steps: int, device: torch.device) -> bool:
    """Whether to drop the finished groups after that many steps."""
    return steps % _STEPS_BETWEEN_DROPS.get(device.type, 1) == 0
