"""The learning rate, as a pure function of the trainer's state, so that it resumes exactly."""

import math
from dataclasses import dataclass

from raycap.config import Phase
from raycap.training.checkpoints import TrainerState


@dataclass(frozen=True)
class LRSchedule:
    phase: Phase
    steps: int  # In an epoch.

    def factor(self, state: TrainerState, step: int) -> float:
        """What multiplies the learning rates at that step of the current epoch."""
        phase, epochs = self.phase, state.epoch + step / self.steps
        warmed = min((epochs + 1 / self.steps) / phase.warmup, 1) if phase.warmup else 1
        if phase.cosine:
            decayed = (1 + math.cos(math.pi * epochs / phase.epochs)) / 2
        elif phase.decay_patience:
            decayed = phase.decay ** state.count_stalls(phase.decay_patience)
        else:
            decayed = phase.decay**state.epoch
        return warmed * decayed / (2 if phase.halve_on_plateau and state.has_plateaued else 1)
