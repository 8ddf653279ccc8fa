"""What the training workers run, and how their progress reaches the terminal and the trackers."""

import contextlib
import time
from dataclasses import dataclass, replace
from functools import partial

import ray.train
import torch

from raycap.config import Phase
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.progress import Progress, say
from raycap.runs import RunFolder
from raycap.runtime import Pool, parallelism
from raycap.runtime.feed import node_cache, tables_nearby
from raycap.runtime.trainer import OnStatus, run_workers
from raycap.stages.context import Context
from raycap.stages.tracking import Log
from raycap.storage.location import as_filesystem
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, distributed, loop
from raycap.training.feed import Feed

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
    with (
        node_cache() as cache,
        context.tracker.epoch_log() as log,
        _StatusDisplay(plan, pool.size, log) as display,
    ):
        work = partial(_work, run, replace(plan, cache=cache), numbers, pool)
        run_workers(context.cluster, pool, run.place, work, display.show)


def ray_feed(readers: int) -> Feed:
    name = f"train-{distributed.get_rank()}"
    return partial(tables_nearby, readers=readers, name=name)


def _work(run: RunFolder, plan: TrainingPlan, numbers: range, pool: Pool, post: OnStatus) -> None:
    device = setup_device(pool.gpus > 0, pool.threads)
    callback = _StatusWriter(run, post)
    try:
        with plan.cache.held():
            loop.train(plan, numbers, device, ray_feed(parallelism.readers(pool)), callback)
    except torch.OutOfMemoryError as error:
        raise RaycapError(
            "Training ran out of GPU memory, even with one image at a time. Choose a smaller "
            "model, or a GPU with more memory."
        ) from error
    callback.close()


@dataclass(frozen=True)
class _Status:
    """A message from rank 0 to the driver."""

    phase: Phase
    state: TrainerState
    speed: dict[str, float] | None  # Only at the end of an epoch.
    workers: int
    is_first: bool  # Since the workers started, or started again.


class _StatusWriter:
    """The workers' side: curves and the status from rank 0, and a report to Ray from all."""

    def __init__(self, run: RunFolder, post: OnStatus) -> None:
        self.post, self.checkpoints = post, run.checkpoints
        is_rank_0 = distributed.get_rank() == 0
        self.tensorboard = TensorBoardLogger(run.tensorboard) if is_rank_0 else None
        self.posted_at: float | None = None

    def on_step_end(self, phase: Phase, state: TrainerState, values: dict[str, float]) -> None:
        if self.tensorboard:
            self.tensorboard.on_step_end(phase, state, values)
            if not self.posted_at or time.monotonic() - self.posted_at >= _SECONDS_BETWEEN_UPDATES:
                self._post_status(phase, state, None)

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        checkpoint = None
        if self.tensorboard:
            self._post_status(phase, state, speed)
            self.tensorboard.on_epoch_end(phase, state, speed)
            files, path = as_filesystem(self.checkpoints / phase.name)
            checkpoint = ray.train.Checkpoint(path, files)
        metrics = {"phase": phase.name, "epoch": state.epoch} | state.history[-1] | speed
        # The loop has saved it already, in its own way, from which a resume is exact.
        in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
        ray.train.report(metrics, checkpoint, checkpoint_upload_mode=in_place)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()

    def _post_status(
        self, phase: Phase, state: TrainerState, speed: dict[str, float] | None
    ) -> None:
        self.post(_Status(phase, state, speed, distributed.get_world_size(), not self.posted_at))
        self.posted_at = time.monotonic()


class _StatusDisplay(contextlib.ExitStack):
    """The driver's side: a line for each epoch and each restart, and a progress bar."""

    def __init__(self, plan: TrainingPlan, workers: int, log: Log) -> None:
        super().__init__()
        self.workers, self.log = workers, log
        self.images = plan.data.size("train")
        self.batch = plan.args.train.images_per_step(self.images)
        self.done_before: dict[str, int] = {}
        self.progress: Progress | None = None
        for phase in plan.args.phases:
            state = plan.checkpoints(phase).load_state()
            self.done_before[phase.name] = self._images_done(state)
            if state.total_steps and not state.finished:
                say(f"train {phase.name}: resuming epoch {state.epoch + 1} after step {state.step}")

    def show(self, status: _Status) -> None:
        phase, state, title = status.phase, status.state, f"train {status.phase.name}"
        if status.is_first and (self.progress or status.workers < self.workers):
            say(
                f"{title}: {'restarted' if self.progress else 'started'} at epoch "
                f"{state.epoch + 1}, step {state.step}, with {status.workers} of "
                f"{self.workers} workers"
            )
        if status.speed is not None:
            say(f"{title}: {_describe_epoch(phase, state, status.speed)}")
            values = state.history[-1] | status.speed
            self.log({f"{phase.name}/{name}": x for name, x in values.items()}, state.epoch)
        if not self.progress or self.progress.title != title:
            self.close()
            bar = Progress(
                title, phase.epochs * self.images, "images", self.done_before[phase.name]
            )
            self.progress = self.enter_context(bar)
        # After a restart, the bar waits until the lost steps are made up.
        self.progress.advance(max(self._images_done(state) - self.progress.done, 0))

    def _images_done(self, state: TrainerState) -> int:
        return state.epoch * self.images + min(state.step * self.batch, self.images)


def _describe_epoch(phase: Phase, state: TrainerState, speed: dict[str, float]) -> str:
    """The log's line for the epoch that has just ended."""
    row, best = state.history[-1], (state.best_epoch or 0) + 1
    shown = (name for name in row if name.endswith(("_loss", "reward")))
    losses = ", ".join(f"{name.replace('_', ' ')} {row[name]:.3f}" for name in shown)
    if phase.is_self_critical and "bad_endings" in row:
        losses += f", bad endings {row['bad_endings']:.1%}"
    remark = " (best)" if best == state.epoch else ""
    if state.epoch - best >= phase.patience:
        remark = f", stopping: epoch {best} is still the best"
    if speed["images_per_second"]:  # A resume may find only the validation left to do.
        remark += f"; {speed['images_per_second']:,.1f} images/s"
        remark += f", {speed['waiting']:.1%} waiting for data"
    return (
        f"epoch {state.epoch}/{phase.epochs}, {losses}, "
        f"validation {state.metric} {row[state.metric]:.3f}{remark}"
    )
