"""Several sequence models as one, whose distribution over tokens is the mean of theirs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raycap.models.generation.search import Condition, SequenceModel


@dataclass(frozen=True)
class _Conditions:
    each: Sequence[Condition]

    def __len__(self) -> int:
        return len(self.each[0])

    @property
    def device(self) -> torch.device:
        return self.each[0].device


@dataclass(frozen=True)
class _Ensemble:
    members: Sequence[SequenceModel[Any]]

    def start(self, condition: _Conditions) -> list[Any]:
        return [m.start(own) for m, own in zip(self.members, condition.each, strict=True)]

    def step(self, state: list[Any], tokens: Tensor) -> tuple[Tensor, list[Any]]:
        steps = [m.step(own, tokens) for m, own in zip(self.members, state, strict=True)]
        log_p = torch.stack([logits.float().log_softmax(-1) for logits, _ in steps])
        return log_p.logsumexp(0) - math.log(len(steps)), [after for _, after in steps]

    def reorder(self, state: list[Any], groups: Tensor, parents: Tensor) -> list[Any]:
        return [m.reorder(own, groups, parents) for m, own in zip(self.members, state, strict=True)]


def ensemble_of(
    models: Sequence[SequenceModel[Any]], conditions: Sequence[Condition]
) -> tuple[SequenceModel[Any], Condition]:
    """The models must share a vocabulary. Each has its own condition, with the same rows."""
    if len(models) == 1:
        return models[0], conditions[0]
    return _Ensemble(models), _Conditions(conditions)
