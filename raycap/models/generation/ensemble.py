"""Several sequence models as one, whose distribution over tokens is the mean of theirs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raycap.models.generation.search import SequenceModel


@dataclass(frozen=True)
class _Ensemble:
    members: Sequence[SequenceModel[Any]]

    def step(self, state: list[Any], tokens: Tensor) -> tuple[Tensor, list[Any]]:
        steps = [m.step(own, tokens) for m, own in zip(self.members, state, strict=True)]
        log_p = torch.stack([logits.float().log_softmax(-1) for logits, _ in steps])
        return log_p.logsumexp(0) - math.log(len(steps)), [after for _, after in steps]

    def reorder(self, state: list[Any], groups: Tensor, parents: Tensor) -> list[Any]:
        return [m.reorder(own, groups, parents) for m, own in zip(self.members, state, strict=True)]


def ensemble_of(models: Sequence[SequenceModel[Any]], states: list[Any]) -> tuple[Any, Any]:
    """One model and its state. The members must share a vocabulary, and their states the rows."""
    return (models[0], states[0]) if len(models) == 1 else (_Ensemble(models), states)
