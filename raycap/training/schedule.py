"""What changes in the course of a phase, as a pure function of its position."""

import math
from dataclasses import dataclass

from raycap.config import Phase
from raycap.models.skeleton_key.decoders import TeacherForcingOptions
from raycap.training.checkpoints import TrainerState


@dataclass(frozen=True)
class LRSchedule:
    phase: Phase
    steps: int  # In an epoch.

    def rate(self, position: TrainerState, step: int) -> float:
        """The share of the learning rates at that step of the position's epoch."""
        phase, epochs = self.phase, position.epoch + step / self.steps
        warmed = min((epochs + 1 / self.steps) / phase.warmup, 1) if phase.warmup else 1
        if phase.cosine:
            decayed = (1 + math.cos(math.pi * epochs / phase.epochs)) / 2
        elif phase.decay_patience:
            decayed = phase.decay ** position.stalls(phase.decay_patience)
        else:
            decayed = phase.decay**position.epoch
        return warmed * decayed / (2 if phase.halve_on_plateau and position.has_plateaued else 1)

    def teaching(self, position: TrainerState) -> TeacherForcingOptions:
        progress = position.epoch / max(self.phase.epochs - 1, 1)
        return TeacherForcingOptions(
            self.phase.label_smoothing, self.phase.scheduled_sampling * progress
        )
