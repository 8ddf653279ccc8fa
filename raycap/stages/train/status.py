"""Training's progress, from the first worker to the terminal and the tracking services."""

import contextlib
import threading
import time
import uuid
from typing import Any

from raycap.config import Phase
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runtime import StatusStore
from raycap.stages.tracking import Log
from raycap.storage.filesystem import as_filesystem
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, distributed

_SECONDS_BETWEEN_UPDATES = 2.0


class StatusWriter:
    """The workers' side: curves and the status from rank 0, and a report to Ray from all."""

    def __init__(self, run: RunFolder, store: StatusStore) -> None:
        self.store, self.checkpoints = store, run.checkpoints
        is_first = distributed.get_rank() == 0
        self.tensorboard = TensorBoardLogger(run.tensorboard) if is_first else None
        self.written_at = 0.0
        self.histories: dict[str, list[dict[str, float]]] = {}
        self.speeds: dict[tuple[str, int], dict[str, float]] = {}
        self.attempt: dict[str, Any] = {}

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        if self.tensorboard:
            self.tensorboard.on_step_end(phase, state, values)
            if time.monotonic() - self.written_at >= _SECONDS_BETWEEN_UPDATES:
                self._write(phase, state)

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        import ray.train

        checkpoint = None
        if self.tensorboard:
            files, path = as_filesystem(self.checkpoints / phase.name)
            checkpoint = ray.train.Checkpoint(path, files)
            self.tensorboard.on_epoch_end(phase, state, speed)
            self.speeds[phase.name, state.epoch - 1] = speed
            self._write(phase, state)
        place = {"phase": phase.name, "epoch": state.epoch}
        # The loop has saved it already, in its own way, from which a resume is exact.
        in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
        metrics = place | state.history[-1] | speed
        ray.train.report(metrics, checkpoint, checkpoint_upload_mode=in_place)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()

    def _write(self, phase: Phase, state: TrainerState) -> None:
        rows = enumerate(state.history)
        self.histories[phase.name] = [row | self.speeds.get((phase.name, n), {}) for n, row in rows]
        place = {"phase": phase.name, "epoch": state.epoch, "step": state.step}
        new = place | {"id": uuid.uuid4().hex, "workers": distributed.get_world_size()}
        self.attempt = self.attempt or new
        self.store.post("status", place | {"histories": self.histories, "attempt": self.attempt})
        self.written_at = time.monotonic()


class StatusDisplay:
    """The driver's side. `follow` needs a thread, as `fit` blocks the main one."""

    def __init__(self, plan: TrainingPlan, workers: int, log: Log) -> None:
        self.phases = {phase.name: phase for phase in plan.args.phases}
        self.metric, self.workers, self.log = plan.args.train.select_by, workers, log
        self.images = plan.data.size("train")
        self.batch = plan.args.train.images_per_step(self.images)
        self.shown: dict[str, int] = {}
        self.done_before: dict[str, int] = {}
        self.attempt: dict[str, Any] = {}
        self.progress: Progress | None = None
        self.open_bar = contextlib.ExitStack()
        for name, phase in self.phases.items():
            state = plan.checkpoints(phase).load_state()
            self.shown[name] = state.epoch
            self.done_before[name] = self._images_at(state.epoch, state.step)
            if state.total_steps and not state.finished:
                say(f"train {name}: resuming epoch {state.epoch + 1} after step {state.step}")

    def follow(self, store: StatusStore, stop: threading.Event) -> None:
        with self.open_bar:
            stopped = False
            while not stopped:
                stopped = stop.wait(_SECONDS_BETWEEN_UPDATES / 2)
                if status := store.read("status"):
                    self._show_attempt(status["attempt"])
                    self._show(status)

    def _show_attempt(self, attempt: dict[str, Any]) -> None:
        if attempt != self.attempt and (self.attempt or attempt["workers"] < self.workers):
            say(
                f"train {attempt['phase']}: {'restarted' if self.attempt else 'started'} at epoch "
                f"{attempt['epoch'] + 1}, step {attempt['step']}, with {attempt['workers']} of "
                f"{self.workers} workers"
            )
        self.attempt = attempt

    def _show(self, status: dict[str, Any]) -> None:
        for name, history in status["histories"].items():
            for epoch in range(self.shown[name], len(history)):
                say(_epoch_line(self.phases[name], epoch, history, self.metric))
                self.log({f"{name}/{k}": value for k, value in history[epoch].items()}, epoch + 1)
            self.shown[name] = max(self.shown[name], len(history))
        phase = self.phases[status["phase"]]
        done = self._images_at(status["epoch"], status["step"])
        if not self.progress or self.progress.title != f"train {phase.name}":
            self.open_bar.close()
            total = phase.epochs * self.images
            bar = Progress(f"train {phase.name}", total, "images", self.done_before[phase.name])
            self.progress = self.open_bar.enter_context(bar)
        if done > self.progress.done:
            self.progress.advance(done - self.progress.done)

    def _images_at(self, epoch: int, step: int) -> int:
        return epoch * self.images + min(step * self.batch, self.images)


def _epoch_line(phase: Phase, epoch: int, history: list[dict[str, float]], metric: str) -> str:
    so_far = TrainerState(metric=metric, history=history[: epoch + 1])
    row, best = history[epoch], so_far.best_epoch or 0
    shown = (name for name in row if name.endswith(("_loss", "reward")))
    losses = ", ".join(f"{name.replace('_', ' ')} {row[name]:.3f}" for name in shown)
    if phase.is_self_critical:
        losses += f", bad endings {row['bad_endings']:.1%}"
    remark = " (best)" if best == epoch else ""
    if epoch - best >= phase.patience:
        remark = f", stopping: epoch {best + 1} is still the best"
    if speed := row.get("images_per_second"):
        remark += f"; {speed:,.1f} images/s, {row['waiting']:.1%} waiting for data"
    return (
        f"train {phase.name}: epoch {epoch + 1}/{phase.epochs}, {losses}, "
        f"validation {metric} {row[metric]:.3f}{remark}"
    )
