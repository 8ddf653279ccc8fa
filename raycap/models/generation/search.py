"""Beam search and nucleus sampling with the length bonus γ, for any next-token model.

Both run a whole batch on the device, and score tokens by `score_tokens`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.config import DecodeConfig
from raycap.models.generation.config import PAD, GenerationConfig
from raycap.models.generation.stopping import stop_if_asked

State = TypeVar("State")
NEG_INF = -torch.inf
# Dropping finished groups makes the host wait for a GPU, so there it is done only now and then.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 4}
_BLOCK = 64
_OUTSIDE_NUCLEUS = 10.0  # Finite, as constraints may rule out the whole nucleus.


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

    def tolist(self) -> list[list[tuple[list[int], float]]]:
        """For each group, the tokens and the score of each sequence that was found."""
        return [
            [
                ([token for token in tokens if token != PAD], score)
                for tokens, score in zip(*group, strict=True)
                if score != NEG_INF
            ]
            for group in zip(self.sequences.tolist(), self.scores.tolist(), strict=True)
        ]


def score_tokens(
    logits: Tensor, so_far: Tensor, groups: Tensor, config: GenerationConfig
) -> Tensor:
    """The logits processor of every search: what each next token adds to a sequence's score.

    That is its log-probability plus the length bonus γ, with no renormalising (Skeleton Key,
    Eq. 7). logits [rows, V], so_far [rows, length], groups [rows] -> [rows, V].
    """
    stop_if_asked()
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


def _may_drop(steps: int, device: torch.device) -> bool:
    """Whether to drop the finished groups after that many steps."""
    return steps % _STEPS_BETWEEN_DROPS.get(device.type, 1) == 0


@torch.no_grad()
def beam_search(
    model: SequenceModel[State],
    state: State,
    last: Tensor,
    beam: int,
    config: GenerationConfig,
    keep: int = 1,
    excluded: Tensor | None = None,
) -> SearchOutput:
    """The `keep` best sequences for each row of `state`, best first; unfinished if none ends.

    `last` [rows] is fed first: the start token, or the last token of a prompt.
    A hypothesis ends when its end token is among the `beam` best continuations of its group.
    `beam` others stay live, until none of them can overtake one that is kept.
    None may end as one of its row's `excluded` sequences [rows, any number, max_length].
    """
    count, device, max_length = len(last), last.device, config.max_length
    best = SearchOutput.empty(count, keep, config, device)
    active = torch.arange(count, device=device)
    tokens = torch.empty(count, 1, 0, dtype=torch.long, device=device)  # [active, width, length]
    scores = torch.zeros(count, 1, device=device)  # [active, width]

    for length in range(max_length + 1):
        logits, state = model.step(state, last)
        so_far, group_of_row = tokens.flatten(0, 1), active.repeat_interleave(scores.shape[1])
        gains = score_tokens(logits, so_far, group_of_row, config)
        suppress_tokens(gains, so_far, config)
        gains = gains.view(*scores.shape, -1)
        ending = scores + gains[:, :, config.tokens.end]
        gains[:, :, config.tokens.end].fill_(NEG_INF)
        extended, parents, next_tokens = _best_continuations(gains, scores, beam)

        padded = F.pad(tokens, (0, max_length - length), value=PAD)
        is_excluded = torch.zeros_like(scores, dtype=torch.bool)
        if excluded is not None:
            is_excluded = (padded[:, :, None] == excluded[active, None]).all(-1).any(-1)
        ending.masked_fill_(is_excluded, NEG_INF)
        candidates = torch.cat([extended, ending], dim=1)
        cutoff = candidates.topk(min(beam, candidates.shape[1])).values[:, -1:]
        _keep_better(best, active, padded, ending.masked_fill(ending < cutoff, NEG_INF))
        if length == max_length:
            has_ended = best.scores[active, :1] != NEG_INF
            _keep_better(best, active, padded, scores.masked_fill(has_ended | is_excluded, NEG_INF))
            break

        groups = torch.arange(len(active), device=device)
        if _may_drop(length + 1, device):
            reach = extended[:, 0] + config.bonus_ahead(length + 1)
            groups = groups[reach > best.scores[active, -1]]
        if not len(groups):
            break
        parents, next_tokens = parents[groups], next_tokens[groups]
        tokens = torch.cat([tokens[groups[:, None], parents], next_tokens[:, :, None]], dim=2)
        active, scores, last = active[groups], extended[groups], next_tokens.flatten()
        state = model.reorder(state, groups, parents)
    return best


def _best_continuations(gains: Tensor, scores: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, parent rows and tokens of the `beam` best in each group, best first."""
    each = min(beam, gains.shape[2])
    # Each row's best first, so that the scores are added to a few tokens rather than to all.
    row_best, row_tokens = _largest(gains, each)
    candidates = (row_best + scores[:, :, None]).flatten(1)
    top, places = candidates.topk(min(beam, candidates.shape[1]))
    return top, places // each, row_tokens.flatten(1).gather(1, places)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow on long rows. The largest lie in the blocks of the largest maxima."""
    size, device = values.shape[-1], values.device
    if size < 4 * count * _BLOCK:
        return values.topk(count)
    whole = size - size % _BLOCK
    blocks = values[..., :whole].unflatten(-1, (-1, _BLOCK)).amax(-1).topk(count).indices
    inside = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=device)).flatten(-2)
    rest = torch.arange(whole, size, device=device).expand(*values.shape[:-1], -1)
    places = torch.cat([inside, rest], dim=-1)
    top, chosen = values.gather(-1, places).topk(count)
    return top, places.gather(-1, chosen)


def _keep_better(best: SearchOutput, active: Tensor, tokens: Tensor, scores: Tensor) -> None:
    """Merge those sequences into `best`. Of equals, the one found first stays ahead."""
    scores = torch.cat([best.scores[active], scores], dim=1)
    places = scores.argsort(dim=1, descending=True, stable=True)[:, : best.scores.shape[1]]
    rows = torch.arange(len(active), device=active.device)[:, None]
    best.sequences[active] = torch.cat([best.sequences[active], tokens], dim=1)[rows, places]
    best.scores[active] = scores[rows, places]


@dataclass(frozen=True)
class NucleusSampler:
    """Nucleus sampling (Holtzman et al. 2020)."""

    top_p: float = 1.0
    temperature: float = 1.0

    @classmethod
    def of(cls, settings: DecodeConfig) -> Self | None:
        return cls(settings.top_p, settings.temperature) if settings.top_p else None

    def draw(self, logits: Tensor) -> Tensor:
        """[..., V] -> a token for each row, by torch's global generator."""
        p, order = (logits / self.temperature).softmax(-1), None
        if self.top_p < 1:
            p, order = p.sort(descending=True)
            p.masked_fill_(p.cumsum(-1) - p >= self.top_p, 0)
        # One random number a row: torch.multinomial draws one for every token.
        running = p.cumsum(-1)
        point = (1 - torch.rand_like(running[..., :1])) * running[..., -1:]
        slot = torch.searchsorted(running, point).clamp(max=p.shape[-1] - 1)
        return (slot if order is None else order.gather(-1, slot)).squeeze(-1)

    def log_probabilities(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """How likely `draw` is to give each `allowed` token. The others get a finite cost."""
        logits = logits / self.temperature
        if self.top_p < 1:
            p, order = logits.masked_fill(~allowed, NEG_INF).softmax(-1).sort(descending=True)
            allowed = allowed & allowed.scatter(-1, order, p.cumsum(-1) - p < self.top_p)
        total = logits.masked_fill(~allowed, NEG_INF).logsumexp(-1, keepdim=True)
        return logits - total - _OUTSIDE_NUCLEUS * ~allowed


@torch.no_grad()
def sample(
    model: SequenceModel[State],
    state: State,
    last: Tensor,
    count: int,
    config: GenerationConfig,
    sampler: NucleusSampler,
) -> SearchOutput:
    """`count` independent sequences for each row of `state`, scored as beam search would."""
    rows, device, end = len(last), last.device, config.tokens.end
    found = SearchOutput.empty(rows, count, config, device)
    found.scores.zero_()
    group = torch.arange(rows, device=device)[:, None]  # [active, 1]
    slot = torch.arange(count, device=device).expand(rows, -1)  # [active, width]
    live = torch.ones_like(slot, dtype=torch.bool)
    last = last[:, None].expand_as(slot)
    state = model.reorder(state, group[:, 0], torch.zeros_like(slot))

    for length in range(config.max_length + 1):
        logits, state = model.step(state, last.flatten())
        so_far = found.sequences[group, slot, :length].flatten(0, 1)
        scores = score_tokens(logits, so_far, group.expand_as(slot).flatten(), config)
        suppress_tokens(scores, so_far, config)
        scores = scores.view(*slot.shape, -1)
        if length == config.max_length:
            found.scores[group, slot] += scores[..., end].where(live, 0)
            break
        last = sampler.draw(scores)
        found.scores[group, slot] += scores.gather(-1, last[..., None])[..., 0].where(live, 0)
        live = live & (last != end)
        found.sequences[group, slot, length] = last.where(live, PAD)

        if _may_drop(length + 1, device):
            # Live rows move to the front of their groups, which shrink to the fullest one.
            kept, width = live.any(1).nonzero(), int(live.sum(1).max())
            if not width:
                break
            front = (~live[kept[:, 0]]).argsort(dim=1, stable=True)[:, :width]
            slot, live, last = slot[kept, front], live[kept, front], last[kept, front]
            group, state = group[kept[:, 0]], model.reorder(state, kept[:, 0], front)
    return found


def search_or_sample(
    model: SequenceModel[State],
    state: State,
    last: Tensor,
    beam: int,
    config: GenerationConfig,
    keep: int,
    settings: DecodeConfig,
) -> SearchOutput:
    """`keep` sequences for each row: samples if the settings have a `top_p`, or else the best."""
    if sampler := NucleusSampler.of(settings):
        return sample(model, state, last, keep, config, sampler)
    return beam_search(model, state, last, max(beam, keep), config, keep)
