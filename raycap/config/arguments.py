"""The sections of the config that decide a model's weights."""

from dataclasses import dataclass, replace
from typing import Any, Self

from raycap.config.data import TextConfig
from raycap.config.decoding import DecodeConfig
from raycap.config.model import ModelConfig
from raycap.config.training import Phase, TrainConfig


@dataclass(frozen=True)
class TrainingArguments:
    seed: int
    text: TextConfig
    model: ModelConfig
    train: TrainConfig
    decode: DecodeConfig  # Validation decodes with it, and so picks the epoch.

    @property
    def phases(self) -> list[Phase]:
        """Those that run."""
        return self.model.select_phases(self.train.phases)

    def of_phase(self, phase: Phase) -> Self:
        changes = self.model.scaffold(self.text, self.train) if phase.is_scaffold else {}
        return replace(self, **changes)

    def for_key(self) -> dict[str, Any]:
        """For a fingerprint. Phases count one by one, and files by their content."""
        return {
            "seed": self.seed,
            "text": self.text.for_key(exclude={"parser_model"}),
            "model": self.model.for_key(),
            "train": self.train.for_key(exclude={"phases", "start_from"}),
            "decode": self.decode.for_key(),
        }
