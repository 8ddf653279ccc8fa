"""TensorBoard curves, a folder for each phase."""

import tempfile

from tensorboardX import SummaryWriter

from raycap.config import Phase
from raycap.metrics.scorer import METRICS
from raycap.storage import Location
from raycap.training.checkpoints import Position

_STEPS_BETWEEN_POINTS = 10


class Curves:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        # Event files grow by appending, which object stores lack: there they go up each epoch.
        self._spool = None if folder.is_local else tempfile.TemporaryDirectory()
        self._local = Location(self._spool.name) if self._spool else folder
        self._writers: dict[str, SummaryWriter] = {}

    def stepped(self, phase: Phase, position: Position, values: dict[str, float]) -> None:
        writer = self._writer(phase, position)
        if position.total_steps % _STEPS_BETWEEN_POINTS == 1:
            for name, value in values.items():
                writer.add_scalar(f"train/{name}", value, position.total_steps)

    def validated(self, phase: Phase, position: Position) -> None:
        writer = self._writer(phase, position)
        for name, value in position.history[-1].items():
            section = "val" if name in (*METRICS, "validation_loss") else "epoch"
            writer.add_scalar(f"{section}/{name}", value, position.total_steps)
        writer.flush()
        self._upload()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._upload()

    def _writer(self, phase: Phase, position: Position) -> SummaryWriter:
        if phase.name not in self._writers:
            # After a resume, purging hides the points that the lost steps had drawn.
            folder = (self._local / phase.name).path
            self._writers[phase.name] = SummaryWriter(folder, purge_step=position.total_steps)
        return self._writers[phase.name]

    def _upload(self) -> None:
        if self._spool:
            self._local.copy_folder(self.folder)
