"""Batched beam search with the length factor γ (Eq. 7), for any sequence model."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from raycap.models.skeleton_key.sequence import SequenceModel
from raycap.models.skeleton_key.vocabulary import END, PAD, START, UNKNOWN

NEG_INF = -torch.inf
# Dropping settled groups makes the host wait for a GPU, so there it is done only now and then.
_STEPS_BETWEEN_DROPS = {"cpu": 1, "cuda": 4}
_BLOCK = 64


class Condition(Protocol):
    """What a model starts from, with a row for each sequence. A tensor is one."""

    def __len__(self) -> int: ...

    @property
    def device(self) -> torch.device: ...


@dataclass(frozen=True)
class GenerationConfig:
    """What any way of writing a sequence keeps to."""

    gamma: float
    max_words: int
    min_words: int = 0
    no_repeat: int = 0  # No run of this many words occurs twice.

    def forbid(self, log_p: Tensor, words: Tensor) -> None:
        """Strike from `log_p` [..., V] the words that may not follow `words` [..., length]."""
        for token in (START, UNKNOWN):
            log_p[..., token].fill_(NEG_INF)
        size, length = self.no_repeat, words.shape[-1]
        if 0 < size <= length:
            runs = words.unfold(-1, size, 1)
            begun_again = (runs[..., :-1] == words[..., None, length - size + 1 :]).all(-1)
            log_p.scatter_(-1, runs[..., -1].where(begun_again, START).clamp(min=START), NEG_INF)


@dataclass(frozen=True)
class SearchOutput:
    """Some sequences for each row of a condition. A place that stayed empty scores NEVER."""

    words: Tensor  # [rows, places, max_words], padded with PAD, without the end token.
    scores: Tensor  # [rows, places] log P + γ · length

    @classmethod
    def empty(cls, rows: int, places: int, rules: GenerationConfig, device: torch.device) -> Self:
        words = torch.full((rows, places, rules.max_words), PAD, device=device)
        return cls(words, torch.full((rows, places), NEG_INF, device=device))


def ended(words: Tensor) -> Tensor:
    """Found words [sequences, max_words] with their end tokens, as targets for teacher forcing."""
    targets = F.pad(words, (0, 1), value=PAD)
    return targets.scatter(1, (words != PAD).sum(1, keepdim=True), END)


def may_drop(steps: int, device: torch.device) -> bool:
    return steps % _STEPS_BETWEEN_DROPS.get(device.type, 1) == 0


@torch.no_grad()
def beam_search(
    model: SequenceModel[Any],
    condition: Condition,
    beam: int,
    rules: GenerationConfig,
    keep: int = 1,
    barred: Tensor | None = None,
) -> SearchOutput:
    """The `keep` best sequences for each row of `condition`, best first; unfinished if none ends.

    A hypothesis ends when its end token is among the `beam` best continuations of its group.
    `beam` others stay live, until none of them can overtake one that is kept.
    None may end as one of its row's `barred` sequences [rows, any number, max_words].
    """
    count, device, max_words = len(condition), condition.device, rules.max_words
    best, state = SearchOutput.empty(count, keep, rules, device), model.start(condition)
    active = torch.arange(count, device=device)
    words = torch.empty(count, 1, 0, dtype=torch.long, device=device)  # [active, width, length]
    scores = torch.zeros(count, 1, device=device)  # [active, width]
    last = torch.full((count,), START, device=device)

    for length in range(max_words + 1):
        logits, state = model.step(state, last)
        log_p = logits.float().log_softmax(-1).view(*scores.shape, -1)
        ending = scores + log_p[:, :, END]
        padded = F.pad(words, (0, max_words - length), value=PAD)
        if barred is not None:
            is_barred = (padded[:, :, None] == barred[active, None]).all(-1).any(-1)
            ending.masked_fill_(is_barred, NEG_INF)
        log_p[:, :, END].fill_(NEG_INF)
        rules.forbid(log_p, words)
        longer, parents, next_words = _best_continuations(log_p, scores + rules.gamma, beam)

        if length >= rules.min_words:
            rivals = torch.cat([longer, ending], dim=1)
            bar = rivals.topk(min(beam, rivals.shape[1])).values[:, -1:]
            _keep_better(best, active, padded, ending.masked_fill(ending < bar, NEG_INF))
        if length == max_words:
            unended = best.scores[active, :1] == NEG_INF
            unended = unended if barred is None else unended & ~is_barred
            _keep_better(best, active, padded, scores.masked_fill(~unended, NEG_INF))
            break

        groups = torch.arange(len(active), device=device)
        if may_drop(length + 1, device):
            # Each further word adds at most γ.
            reach = longer[:, 0] + max(rules.gamma, 0) * (max_words - length - 1)
            groups = groups[reach > best.scores[active, -1]]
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


def _keep_better(best: SearchOutput, active: Tensor, words: Tensor, scores: Tensor) -> None:
    """Of equals, the one found first stays ahead."""
    scores = torch.cat([best.scores[active], scores], dim=1)
    places = scores.argsort(dim=1, descending=True, stable=True)[:, : best.scores.shape[1]]
    rows = torch.arange(len(active), device=active.device)[:, None]
    best.words[active] = torch.cat([best.words[active], words], dim=1)[rows, places]
    best.scores[active] = scores[rows, places]
