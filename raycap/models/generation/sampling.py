"""Nucleus sampling (Holtzman et al. 2020) with the length bonus γ, for any sequence model."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from raycap.config import DecodeConfig
from raycap.models.generation import search
from raycap.models.generation.config import PAD, GenerationConfig
from raycap.models.generation.search import NEG_INF, SearchOutput, SequenceModel, State

_OUTSIDE_NUCLEUS = 10.0  # Finite, as constraints may rule out the whole nucleus.


@dataclass(frozen=True)
class NucleusSampler:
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
        scores = search.score_tokens(logits, so_far, group.expand_as(slot).flatten(), config)
        search.suppress_tokens(scores, so_far, config)
        scores = scores.view(*slot.shape, -1)
        if length == config.max_length:
            found.scores[group, slot] += scores[..., end].where(live, 0)
            break
        last = sampler.draw(scores)
        found.scores[group, slot] += scores.gather(-1, last[..., None])[..., 0].where(live, 0)
        live = live & (last != end)
        found.sequences[group, slot, length] = last.where(live, PAD)

        if search.may_drop(length + 1, device):
            # Live rows move to the front of their groups, which shrink to the fullest one.
            kept, width = live.any(1).nonzero(), int(live.sum(1).max())
            if not width:
                break
            front = (~live[kept[:, 0]]).argsort(dim=1, stable=True)[:, :width]
            slot, live, last = slot[kept, front], live[kept, front], last[kept, front]
            group, state = group[kept[:, 0]], model.reorder(state, kept[:, 0], front)
    return found
