"""Saving a phase at any step, and restoring it.

Training stops only while the tensors are copied to the host. A thread then writes that snapshot,
and there is never more than one.
"""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict

from torch import Tensor
from torch.optim import Optimizer

from raycap.migrations import write_stored
from raycap.models.weights import read_tensors, snapshot, write_snapshot
from raycap.runs.checkpoints import CheckpointFiles, TrainerState
from raycap.storage import Location
from raycap.training.optimization import EMA, averaged
from raycap.training.step import TrainModule


class Checkpoints(CheckpointFiles):
    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self._writing: Future[None] | None = None

    def save(
        self, state: TrainerState, module: TrainModule, optimizer: Optimizer, ema: EMA | None
    ) -> None:
        """Starts to write a checkpoint. It is there once `wait` has returned."""
        self.wait()
        files = {}
        if state.step == 0 and state.best_epoch == state.epoch - 1:
            with averaged(ema):
                files[self._best(state)] = snapshot(module.checkpoint_weights())
        if not state.finished:
            tensors = {f"model/{name}": x for name, x in module.checkpoint_weights().items()}
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
            tensors |= {f"average/{n}": x for n, x in enumerate(ema.means if ema else ())}
            files[self._latest(state)] = snapshot(tensors)
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(self._write, copy.deepcopy(state), files)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Until the last checkpoint is written. Raises the error that kept it from that."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, state: TrainerState, files: dict[Location, dict[str, Tensor]]) -> None:
        best, latest = self._best(state), self._latest(state)
        checksums = {name: x for name, x in self._load()[1].items() if name == best.name}
        for file, tensors in files.items():
            checksums[file.name] = write_snapshot(file, tensors)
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
