"""What the training workers run, and how their progress reaches the terminal and the trackers."""

import contextlib
import time
import uuid
from functools import partial
from typing import Any

import ray.train
import torch

from raycap.config import Phase
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runtime import Pool, pools
from raycap.runtime.streaming import through_tasks
from raycap.runtime.trainer import OnStatus, run_workers
from raycap.stages.context import Context
from raycap.stages.tracking import Log
from raycap.storage.filesystem import as_filesystem
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, distributed, loop

_SECONDS_BETWEEN_UPDATES = 2.0


def train_on_workers(context: Context, plan: TrainingPlan, numbers: range, pool: Pool) -> None:
    """The run's folder is Ray Train's experiment, so that `Result.from_path` opens it."""
    run = context.run
    if run.train_results.exists():
        files, path = as_filesystem(run.place)
        try:
            ray.train.Result.from_path(path, files)
        except Exception:  # Cut short, or of deleted checkpoints. Ray Train would refuse to start.
            run.train_results.remove()
    work = partial(_work, run, plan, numbers, pool)
    with context.tracker.epoch_log() as log, _StatusDisplay(plan, pool.size, log) as display:
        run_workers(context.cluster, pool, run.place, work, display.show)


def ray_feed(readers: int) -> loop.Feed:
    # Spread out, the feed would keep nodes up that training does not need.
    name = f"train-{distributed.get_rank()}"
    return partial(through_tasks, concurrency=readers, name=name, nearby=True)


def _work(run: RunFolder, plan: TrainingPlan, numbers: range, pool: Pool, post: OnStatus) -> None:
    device = setup_device(pool.gpus > 0, pool.threads)
    callback = _StatusWriter(run, post)
    try:
        loop.train(plan, numbers, device, ray_feed(pools.readers(pool)), callback)
    except torch.OutOfMemoryError as error:
        hint = "Add workers, or lower train.batch_size under a new --name."
        raise RaycapError(f"Training ran out of GPU memory. {hint}") from error
    callback.close()


class _StatusWriter:
    """The workers' side: curves and the status from rank 0, and a report to Ray from all."""

    def __init__(self, run: RunFolder, post: OnStatus) -> None:
        self.post, self.checkpoints = post, run.checkpoints
        is_first = distributed.get_rank() == 0
        self.tensorboard = TensorBoardLogger(run.tensorboard) if is_first else None
        self.posted_at = 0.0
        self.histories: dict[str, list[dict[str, float]]] = {}
        self.speeds: dict[tuple[str, int], dict[str, float]] = {}
        self.attempt: dict[str, Any] = {}

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        if self.tensorboard:
            self.tensorboard.on_step_end(phase, state, values)
            if time.monotonic() - self.posted_at >= _SECONDS_BETWEEN_UPDATES:
                self._post_status(phase, state)

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        checkpoint = None
        if self.tensorboard:
            files, path = as_filesystem(self.checkpoints / phase.name)
            checkpoint = ray.train.Checkpoint(path, files)
            self.tensorboard.on_epoch_end(phase, state, speed)
            self.speeds[phase.name, state.epoch - 1] = speed
            self._post_status(phase, state)
        position = {"phase": phase.name, "epoch": state.epoch}
        # The loop has saved it already, in its own way, from which a resume is exact.
        in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
        metrics = position | state.history[-1] | speed
        ray.train.report(metrics, checkpoint, checkpoint_upload_mode=in_place)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()

    def _post_status(self, phase: Phase, state: TrainerState) -> None:
        self.histories[phase.name] = [
            row | self.speeds.get((phase.name, epoch), {})
            for epoch, row in enumerate(state.history)
        ]
        position = {"phase": phase.name, "epoch": state.epoch, "step": state.step}
        if not self.attempt:  # The driver tells a restart by a change of this.
            self.attempt = position | {
                "id": uuid.uuid4().hex,
                "workers": distributed.get_world_size(),
            }
        self.post(position | {"histories": self.histories, "attempt": self.attempt})
        self.posted_at = time.monotonic()


class _StatusDisplay(contextlib.ExitStack):
    """The driver's side: a line for each epoch and each restart, and a progress bar."""

    def __init__(self, plan: TrainingPlan, workers: int, log: Log) -> None:
        super().__init__()
        self.phases = {phase.name: phase for phase in plan.args.phases}
        self.metric, self.workers, self.log = plan.args.train.select_by, workers, log
        self.images = plan.data.size("train")
        self.batch = plan.args.train.images_per_step(self.images)
        self.epochs_shown: dict[str, int] = {}
        self.done_before: dict[str, int] = {}
        self.attempt: dict[str, Any] = {}
        self.progress: Progress | None = None
        for name, phase in self.phases.items():
            state = plan.checkpoints(phase).load_state()
            self.epochs_shown[name] = state.epoch
            self.done_before[name] = self._images_at(state.epoch, state.step)
            if state.total_steps and not state.finished:
                say(f"train {name}: resuming epoch {state.epoch + 1} after step {state.step}")

    def show(self, status: dict[str, Any]) -> None:
        self._show_attempt(status["attempt"])
        for name, history in status["histories"].items():
            for epoch in range(self.epochs_shown[name], len(history)):
                say(_epoch_line(self.phases[name], epoch, history, self.metric))
                self.log({f"{name}/{k}": value for k, value in history[epoch].items()}, epoch + 1)
                self.epochs_shown[name] = epoch + 1
        self._show_bar(
            self.phases[status["phase"]], self._images_at(status["epoch"], status["step"])
        )

    def _show_attempt(self, attempt: dict[str, Any]) -> None:
        if attempt != self.attempt and (self.attempt or attempt["workers"] < self.workers):
            say(
                f"train {attempt['phase']}: {'restarted' if self.attempt else 'started'} at epoch "
                f"{attempt['epoch'] + 1}, step {attempt['step']}, with {attempt['workers']} of "
                f"{self.workers} workers"
            )
        self.attempt = attempt

    def _show_bar(self, phase: Phase, done: int) -> None:
        if not self.progress or self.progress.title != f"train {phase.name}":
            self.close()
            total = phase.epochs * self.images
            bar = Progress(f"train {phase.name}", total, "images", self.done_before[phase.name])
            self.progress = self.enter_context(bar)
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
