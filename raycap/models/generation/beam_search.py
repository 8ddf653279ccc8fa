"""Batched beam search with the length bonus γ, for any sequence model."""

import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.models.generation import search
from raycap.models.generation.config import PAD, GenerationConfig
from raycap.models.generation.search import NEG_INF, SearchOutput, SequenceModel, State

_BLOCK = 64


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
        gains = search.score_tokens(logits, so_far, group_of_row, config)
        search.suppress_tokens(gains, so_far, config)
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
        if search.may_drop(length + 1, device):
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
