"""One phase's checkpoints. `state.json` is replaced last and names the files that belong to it."""

import itertools
import math
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor, nn

from raycap.models.folder import read_tensors, write_tensors
from raycap.storage import Location
from raycap.training.ema import EMA, averaged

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

    def stalls(self, patience: int) -> int:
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
    def state(self) -> Location:
        return self.folder / "state.json"

    def position(self) -> TrainerState:
        if not self.state.exists():
            return TrainerState()
        return TrainerState(**self.state.read_versioned(FORMAT_VERSION)["position"])

    def save(
        self,
        position: TrainerState,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        average: EMA | None = None,
    ) -> None:
        best, latest = self._best(position), self._latest(position)
        if position.step == 0 and position.best_epoch == position.epoch - 1:
            with averaged(average):
                write_tensors(best, model.state_dict())
        if not position.finished:
            tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
            tensors |= {f"average/{n}": x for n, x in enumerate(average.means if average else ())}
            write_tensors(latest, tensors)
        self.state.write_json({"format_version": FORMAT_VERSION, "position": asdict(position)})
        needed = (self.state, best) if position.finished else (self.state, best, latest)
        for file in self.folder.files():
            if file not in needed:
                file.remove()

    def restore(
        self,
        position: TrainerState,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        average: EMA | None = None,
    ) -> None:
        weights, state = {}, optimizer.state_dict()
        state["state"] = {}
        for key, tensor in read_tensors(self._latest(position)).items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case ["optimizer", index, name]:
                    state["state"].setdefault(int(index), {})[name] = tensor
                case ["average", index] if average:
                    average.means[int(index)].copy_(tensor)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    def best_weights(self, child: str) -> dict[str, Tensor]:
        """Those of the "decoder" or the "encoder"."""
        named = read_tensors(self._best(self.position())).items()
        prefix = f"{child}."
        return {k.removeprefix(prefix): weights for k, weights in named if k.startswith(prefix)}

    def _best(self, position: TrainerState) -> Location:
        return self.folder / f"best-epoch-{(position.best_epoch or 0) + 1}.safetensors"

    def _latest(self, position: TrainerState) -> Location:
        return self.folder / f"epoch-{position.epoch + 1}-step-{position.step}.safetensors"
