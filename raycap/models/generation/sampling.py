"""Nucleus sampling (Holtzman et al. 2020) with the length factor γ, for any sequence model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raycap.models.generation.beam_search import (
    NEG_INF,
    Condition,
    GenerationConfig,
    SearchOutput,
    may_drop,
)
from raycap.models.skeleton_key.sequence import SequenceModel
from raycap.models.skeleton_key.vocabulary import END, PAD, START


@dataclass(frozen=True)
class NucleusSampler:
    top_p: float = 1.0
    temperature: float = 1.0

    def draw(self, logits: Tensor) -> Tensor:
        """[..., V] -> a word for each row, by torch's global generator."""
        p, order = (logits / self.temperature).softmax(-1), None
        if self.top_p < 1:
            p, order = p.sort(descending=True)
            p.masked_fill_(p.cumsum(-1) - p >= self.top_p, 0)
        # One random number a row: torch.multinomial draws one for every word.
        running = p.cumsum(-1)
        point = (1 - torch.rand_like(running[..., :1])) * running[..., -1:]
        place = torch.searchsorted(running, point).clamp(max=p.shape[-1] - 1)
        return (place if order is None else order.gather(-1, place)).squeeze(-1)


@torch.no_grad()
def sample(
    model: SequenceModel[Any],
    condition: Condition,
    count: int,
    rules: GenerationConfig,
    nucleus: NucleusSampler,
) -> SearchOutput:
    """`count` independent sequences for each row of `condition`, scored as beam search would.

    γ is added to the log-probability of every word but the end token before the draw.
    """
    rows, device = len(condition), condition.device
    found = SearchOutput.empty(rows, count, rules, device)
    found.scores.zero_()
    group = torch.arange(rows, device=device)[:, None]  # [active, 1]
    place = torch.arange(count, device=device).expand(rows, -1)  # [active, width]
    live, last = torch.ones_like(place, dtype=torch.bool), torch.full_like(place, START)
    state = model.reorder(model.start(condition), group[:, 0], torch.zeros_like(place))

    for length in range(rules.max_words + 1):
        logits, state = model.step(state, last.flatten())
        gains = logits.float().log_softmax(-1).view(*place.shape, -1).add_(rules.gamma)
        gains[..., END] -= rules.gamma
        if length == rules.max_words:
            found.scores[group, place] += gains[..., END].where(live, 0)
            break
        rules.forbid(gains, found.words[group, place, :length])
        if length < rules.min_words:
            gains[..., END].fill_(NEG_INF)
        last = nucleus.draw(gains)
        found.scores[group, place] += gains.gather(-1, last[..., None])[..., 0].where(live, 0)
        live = live & (last != END)
        found.words[group, place, length] = last.where(live, PAD)

        if may_drop(length + 1, device):
            # Live rows move to the front of their groups, which shrink to the fullest one.
            kept, width = live.any(1).nonzero(), int(live.sum(1).max())
            if not width:
                break
            front = (~live[kept[:, 0]]).argsort(dim=1, stable=True)[:, :width]
            place, live, last = place[kept, front], live[kept, front], last[kept, front]
            group, state = group[kept[:, 0]], model.reorder(state, kept[:, 0], front)
    return found
