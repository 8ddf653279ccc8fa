"""What a phase trains, as one module for DDP, and saving and restoring it at any step."""

from collections.abc import Mapping
from dataclasses import asdict

from torch import Tensor, nn
from torch.optim import Optimizer

from raycap.data.loader import Batch
from raycap.migrations import write_stored
from raycap.models.base import CaptionModel
from raycap.models.outputs import Losses
from raycap.models.vision.encoder import ImageEncoder
from raycap.models.weights import read_tensors, with_prefix, write_tensors
from raycap.runs.checkpoints import CheckpointFiles, TrainerState
from raycap.training.optimization import EMA, averaged


class TrainModule(nn.Module):
    """A configured model, and the encoder if that learns too.

    The encoder stays in evaluation mode. Batch statistics would differ from worker to worker, and
    from the features that are cached afterwards.
    """

    def __init__(self, model: CaptionModel, encoder: ImageEncoder | None) -> None:
        super().__init__()
        self.model, self.encoder = model, encoder
        if encoder:
            encoder.unfreeze()

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The model's, and then the encoder's: each has its own learning rate."""
        return [[x for x in child.parameters() if x.requires_grad] for child in self.children()]

    def forward(self, batch: Batch, inputs: Tensor) -> Losses:
        """`inputs` are features, or pixels for an encoder that learns."""
        return self.model(batch, self.encoder(inputs) if self.encoder else inputs)

    def checkpoint_weights(self) -> dict[str, Tensor]:
        encoder = self.encoder.state_dict(prefix="encoder.") if self.encoder else {}
        return {f"decoder.{k}": x for k, x in self.model.trained_state_dict().items()} | encoder

    def load_checkpoint_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_trained_state_dict(with_prefix("decoder.", weights))
        if self.encoder:
            self.encoder.load_state_dict(with_prefix("encoder.", weights))


class Checkpoints(CheckpointFiles):
    def save(
        self, state: TrainerState, module: TrainModule, optimizer: Optimizer, ema: EMA | None
    ) -> None:
        best, latest = self._best(state), self._latest(state)
        checksums = {name: x for name, x in self._load()[1].items() if name == best.name}
        if state.step == 0 and state.best_epoch == state.epoch - 1:
            with averaged(ema):
                checksums[best.name] = write_tensors(best, module.checkpoint_weights())
        if not state.finished:
            tensors = {f"model/{name}": x for name, x in module.checkpoint_weights().items()}
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
            tensors |= {f"average/{n}": x for n, x in enumerate(ema.means if ema else ())}
            checksums[latest.name] = write_tensors(latest, tensors)
        write_stored(self.state_file, {"position": asdict(state), "sha256": checksums})
        needed = [self.state_file, best] if state.finished else [self.state_file, best, latest]
        for file in self.folder.files():
            if file not in needed:
                file.remove()

    def restore(
        self, state: TrainerState, module: TrainModule, optimizer: Optimizer, ema: EMA | None
    ) -> None:
        weights, moments = {}, optimizer.state_dict()
        moments["state"] = {}
        for key, tensor in read_tensors(self._latest(state), self._load()[1]).items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case ["optimizer", index, name]:
                    moments["state"].setdefault(int(index), {})[name] = tensor
                case ["average", index] if ema:
                    ema.means[int(index)].copy_(tensor)
        module.load_checkpoint_weights(weights)
        optimizer.load_state_dict(moments)
