"""TensorBoard curves, a folder for each phase."""

import contextlib
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

# SummaryWriter's thread dies on a full disk, after which its callers block for good.
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from raycap.config import Phase
from raycap.metrics.scorer import VALIDATION_METRICS
from raycap.storage import Location
from raycap.storage.location import explain_full_disk
from raycap.training.checkpoints import TrainerState

_OF_VALIDATION = (*VALIDATION_METRICS, "validation_loss", "bad_endings")
_SECONDS_BETWEEN_FLUSHES = 60.0


class TensorBoardLogger:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        # Event files grow by appending, which object stores lack: there they go up whole.
        self._spool = None if folder.is_local else tempfile.TemporaryDirectory()
        self._local = Location(self._spool.name) if self._spool else folder
        self._writers: dict[str, EventsWriter] = {}
        self._flushed_at = time.monotonic()

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        if state.is_at_log_line:
            self._add(phase, state, {f"train/{name}": value for name, value in values.items()})
        if time.monotonic() - self._flushed_at >= _SECONDS_BETWEEN_FLUSHES:
            self._flush()

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        named = {
            f"{'val' if name in _OF_VALIDATION else 'epoch'}/{name}": value
            for name, value in (state.history[-1] | speed).items()
        }
        self._add(phase, state, named)
        self._flush()

    def close(self) -> None:
        self._flush()
        for writer in self._writers.values():
            writer.close()

    def _add(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        moment = {"step": state.total_steps, "wall_time": time.time()}
        with self._writing():
            if phase.name not in self._writers:
                (folder := Path(self._local.path, phase.name)).mkdir(parents=True, exist_ok=True)
                writer = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
                self._writers[phase.name] = writer
                # After a resume, this hides the points that the lost steps had drawn.
                writer.write_event(Event(session_log=SessionLog(status=SessionLog.START), **moment))
            for name, value in values.items():
                self._writers[phase.name].write_event(Event(summary=scalar(name, value), **moment))

    def _flush(self) -> None:
        with self._writing():
            for writer in self._writers.values():
                writer.flush()
        if self._spool:
            self._local.copy_folder(self.folder)
        self._flushed_at = time.monotonic()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            explain_full_disk(error, self.folder, self._local)
            raise
