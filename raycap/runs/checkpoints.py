"""A phase's checkpoints. `state.json` is replaced last, and names their files."""

import itertools
import math
from dataclasses import dataclass, field

from torch import Tensor

from raycap.errors import RaycapError
from raycap.migrations import read_stored
from raycap.models.weights import read_tensors, with_prefix
from raycap.storage import Location

_STEPS_BETWEEN_LOG_LINES = 10


@dataclass
class TrainerState:
    """How far a phase has come. With the seed, this also fixes the order and the random state."""

    key: str = ""  # Of the phase's data and settings.
    metric: str = "CIDEr"  # The validation score that picks the best epoch.
    epoch: int = 0
    step: int = 0  # Within the epoch.
    total_steps: int = 0
    loss_sums: list[list[float]] = field(default_factory=list)  # This epoch's losses and tokens.
    history: list[dict[str, float]] = field(default_factory=list)  # A row for each epoch.
    finished: bool = False
    # How many each worker cuts its share of a batch into, on which its dropout depends.
    micro_batches: list[int] = field(default_factory=list)

    @property
    def is_at_log_line(self) -> bool:
        return self.total_steps % _STEPS_BETWEEN_LOG_LINES == 1

    @property
    def best_epoch(self) -> int | None:
        """The first with the highest decoded validation score."""
        scores = [row[self.metric] for row in self.history]
        return scores.index(max(scores)) if scores else None

    @property
    def best_score(self) -> float:
        return max(row[self.metric] for row in self.history)

    def count_stalls(self, patience: int) -> int:
        """How often `patience` more epochs have passed without a better score."""
        best, waited, count = -math.inf, 0, 0
        for score in (row[self.metric] for row in self.history):
            best, waited = (score, 0) if score > best else (best, waited + 1)
            count += waited > 0 and waited % patience == 0
        return count

    @property
    def has_plateaued(self) -> bool:
        """Whether the validation loss has ever failed to fall from one epoch to the next."""
        losses = [row["validation_loss"] for row in self.history]
        return any(later >= earlier for earlier, later in itertools.pairwise(losses))


class CheckpointFiles:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @property
    def state_file(self) -> Location:
        return self.folder / "state.json"

    def load_state(self) -> TrainerState:
        return self._load()[0]

    def best_weights(self, child: str) -> dict[str, Tensor]:
        """The best epoch's weights of one `child`: "decoder" or "encoder"."""
        return with_prefix(f"{child}.", self.load_best()[1])

    def load_best(self) -> tuple[TrainerState, dict[str, Tensor]]:
        """A phase that is still training may replace its best epoch at any moment."""
        while True:
            state, checksums = self._load()
            try:
                return state, read_tensors(self._best(state), checksums)
            except RaycapError:
                if self.load_state().best_epoch == state.best_epoch:
                    raise

    def copy_finished(self, target: Location) -> None:
        """Copy the state and the best epoch. The run may still be removing its other files."""
        for file in (self._best(self.load_state()), self.state_file):
            (target / file.name).write_bytes(file.read_bytes())

    def _load(self) -> tuple[TrainerState, dict[str, str]]:
        """The state, and the checksums of the files that it names."""
        if not self.state_file.exists():
            return TrainerState(), {}
        stored = read_stored(self.state_file)
        return TrainerState(**stored["position"]), stored.get("sha256", {})

    def _best(self, state: TrainerState) -> Location:
        return self.folder / f"best-epoch-{(state.best_epoch or 0) + 1}.safetensors"

    def _latest(self, state: TrainerState) -> Location:
        return self.folder / f"epoch-{state.epoch + 1}-step-{state.step}.safetensors"
