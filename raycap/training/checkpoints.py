"""One phase's checkpoints. `state.json` is replaced last and names the files that belong to it."""

import itertools
import math
from dataclasses import asdict, dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from raycap.models.weights import read_tensors, write_tensors
from raycap.storage import Location
from raycap.training.ema import EMA, averaged
from raycap.training.train_module import TrainModule, with_prefix

FORMAT_VERSION = 1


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

    @property
    def best_epoch(self) -> int | None:
        """The first with the highest decoded validation score."""
        scores = [row[self.metric] for row in self.history]
        return scores.index(max(scores)) if scores else None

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


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    @property
    def state_file(self) -> Location:
        return self.folder / "state.json"

    def load_state(self) -> TrainerState:
        if not self.state_file.exists():
            return TrainerState()
        return TrainerState(**self.state_file.read_versioned(FORMAT_VERSION)["position"])

    def save(
        self, state: TrainerState, module: TrainModule, optimizer: Optimizer, ema: EMA | None
    ) -> None:
        best, latest = self._best(state), self._latest(state)
        if state.step == 0 and state.best_epoch == state.epoch - 1:
            with averaged(ema):
                write_tensors(best, module.checkpoint_weights())
        if not state.finished:
            tensors = {f"model/{name}": x for name, x in module.checkpoint_weights().items()}
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
            tensors |= {f"average/{n}": x for n, x in enumerate(ema.means if ema else ())}
            write_tensors(latest, tensors)
        self.state_file.write_json({"format_version": FORMAT_VERSION, "position": asdict(state)})
        needed = [self.state_file, best] + [latest] * (not state.finished)
        for file in self.folder.files():
            if file not in needed:
                file.remove()

    def restore(
        self, state: TrainerState, module: TrainModule, optimizer: Optimizer, ema: EMA | None
    ) -> None:
        weights, moments = {}, optimizer.state_dict()
        moments["state"] = {}
        for key, tensor in read_tensors(self._latest(state)).items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case ["optimizer", index, name]:
                    moments["state"].setdefault(int(index), {})[name] = tensor
                case ["average", index] if ema:
                    ema.means[int(index)].copy_(tensor)
        module.load_checkpoint_weights(weights)
        optimizer.load_state_dict(moments)

    def best_weights(self, child: str) -> dict[str, Tensor]:
        """Those of the "decoder" or the "encoder"."""
        return with_prefix(f"{child}.", read_tensors(self._best(self.load_state())))

    def _best(self, state: TrainerState) -> Location:
        return self.folder / f"best-epoch-{(state.best_epoch or 0) + 1}.safetensors"

    def _latest(self, state: TrainerState) -> Location:
        return self.folder / f"epoch-{state.epoch + 1}-step-{state.step}.safetensors"
