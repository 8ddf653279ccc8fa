"""Batched beam search with the length factor γ (Eq. 7), for any sequence model."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.models.sequence import SequenceModel
from raycap.text.vocabulary import END, PAD, START, UNKNOWN

_NEVER = -torch.inf
# Dropping settled groups makes the host wait for a GPU, so there it is done only now and then.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 4}
_BLOCK = 64


class Condition(Protocol):
    """What a model starts from, with a row for each sequence. A tensor is one."""

    def __len__(self) -> int: ...

    @property
    def device(self) -> torch.device: ...


@dataclass(frozen=True)
class Found:
    words: Tensor  # [sequences, max_words], padded with PAD, without the end token.
    scores: Tensor  # [sequences] log P + γ · length

    def ended(self) -> Tensor:
        """The words with their end tokens, as targets for a teacher-forced pass."""
        targets = F.pad(self.words, (0, 1), value=PAD)
        return targets.scatter(1, (self.words != PAD).sum(1, keepdim=True), END)


@torch.no_grad()
def beam_search(
    model: SequenceModel[Any],
    condition: Condition,
    beam: int,
    gamma: float,
    max_words: int,
    min_words: int = 0,
    barred: Tensor | None = None,
) -> Found:
    """The best sequence for each row of `condition`, or the best unfinished one if none ends.

    A hypothesis ends when its end token is among the `beam` best continuations of its group.
    `beam` others stay live, until none of them can overtake the best ended one.
    None may end as one of its row's `barred` sequences [rows, any number, max_words].
    """
    count, device = len(condition), condition.device
    best = Found(
        torch.full((count, max_words), PAD, device=device),
        torch.full((count,), _NEVER, device=device),
    )
    state = model.start(condition)
    active = torch.arange(count, device=device)
    words = torch.empty(count, 1, 0, dtype=torch.long, device=device)  # [active, width, length]
    scores = torch.zeros(count, 1, device=device)  # [active, width]
    last = torch.full((count,), START, device=device)

    for length in range(max_words + 1):
        logits, state = model.step(state, last)
        log_p = logits.float().log_softmax(-1).view(*scores.shape, -1)
        ending = scores + log_p[:, :, END]
        if barred is not None:
            padded = F.pad(words, (0, max_words - length), value=PAD)
            is_barred = (padded[:, :, None] == barred[active, None]).all(-1).any(-1)
            ending.masked_fill_(is_barred, _NEVER)
        for token in (END, START, UNKNOWN):
            log_p[:, :, token].fill_(_NEVER)
        longer, parents, next_words = _best_continuations(log_p, scores + gamma, beam)

        if length >= min_words:
            rivals = torch.cat([longer, ending], dim=1)
            bar = rivals.topk(min(beam, rivals.shape[1])).values[:, -1:]
            _keep_better(best, active, words, ending.masked_fill(ending < bar, _NEVER))
        if length == max_words:
            unended = best.scores[active, None] == _NEVER
            unended = unended if barred is None else unended & ~is_barred
            _keep_better(best, active, words, scores.masked_fill(~unended, _NEVER))
            break

        groups = torch.arange(len(active), device=device)
        if (length + 1) % _STEPS_BETWEEN_DROPS.get(device.type, 1) == 0:
            # Each further word adds at most γ.
            reach = longer[:, 0] + max(gamma, 0) * (max_words - length - 1)
            groups = groups[reach > best.scores[active]]
        if not len(groups):
            break
        parents, next_words = parents[groups], next_words[groups]
        words = torch.cat([words[groups[:, None], parents], next_words[:, :, None]], dim=2)
        active, scores, last = active[groups], longer[groups], next_words.flatten()
        state = model.reorder(state, groups, parents)
    return best


def _best_continuations(log_p: Tensor, scores: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, parent rows and words of the `beam` best in each group, best first."""
    each = min(beam, log_p.shape[2])
    # Each row's best first, so that the scores are added to a few words rather than to all.
    row_best, row_words = _largest(log_p, each)
    candidates = (row_best + scores[:, :, None]).flatten(1)
    top, places = candidates.topk(min(beam, candidates.shape[1]))
    return top, places // each, row_words.flatten(1).gather(1, places)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow on long rows: the largest lie in the blocks of the largest maxima."""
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


def _keep_better(best: Found, active: Tensor, words: Tensor, scores: Tensor) -> None:
    score, row = scores.max(1)
    better, length = score > best.scores[active], words.shape[2]
    best.scores[active] = score.where(better, best.scores[active])
    # Later hypotheses are longer, so they cover the words of earlier ones.
    chosen = words[torch.arange(len(row), device=row.device), row]
    best.words[active, :length] = chosen.where(better[:, None], best.words[active, :length])
