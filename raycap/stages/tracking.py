"""MLflow and Weights & Biases, through Ray's integrations. Only the driver talks to them."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from raycap.config import Config, TrackingConfig
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs.folder import RunFolder, dotted_settings
from raycap.storage import fingerprint

Log = Callable[[dict[str, float], int], None]


def check_tracking(tracking: TrackingConfig) -> None:
    for name, target in tracking.model_dump().items():
        if target and not importlib.util.find_spec(name):
            raise RaycapError(f"tracking.{name}: needs a package. Run `pip install {name}`.")


def tune_callbacks(run: RunFolder, tracking: TrackingConfig) -> list[Any]:
    callbacks: list[Any] = []
    if tracking.mlflow:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callbacks.append(MLflowLoggerCallback(tracking.mlflow, experiment_name=run.place.name))
    if tracking.wandb:
        from ray.air.integrations.wandb import WandbLoggerCallback

        callbacks.append(WandbLoggerCallback(tracking.wandb, run.place.name, dir=_wandb_dir(run)))
    return callbacks


@contextlib.contextmanager
def epoch_log(run: RunFolder, config: Config) -> Iterator[Log]:
    """A tracker that cannot be reached at the start is an error. Later, it only gets a warning."""
    logs: dict[str, Log] = {}
    with contextlib.ExitStack() as stack:
        for name, start in (("mlflow", _mlflow), ("wandb", _wandb)):
            if getattr(config.tracking, name):
                try:
                    logs[name] = stack.enter_context(start(run, config))
                except Exception as error:  # Each has many kinds of its own.
                    raise RaycapError(f"tracking.{name}: {_first_line(error)}") from error

        def log(values: dict[str, float], epoch: int) -> None:
            for name, send in logs.items():
                try:
                    send(values, epoch)
                except Exception as error:
                    say(f"Warning: tracking.{name} missed epoch {epoch}: {_first_line(error)}")

        yield log


@contextlib.contextmanager
def _mlflow(run: RunFolder, config: Config) -> Iterator[Log]:
    from ray.air.integrations.mlflow import setup_mlflow

    mlflow: Any = setup_mlflow(
        dotted_settings(config),
        config.tracking.mlflow,
        experiment_name=run.place.name,
        run_name="train",
        create_experiment_if_not_exists=True,
    )
    with mlflow.active_run() as active:
        # By its id, as the active run belongs to this thread alone.
        yield lambda values, epoch: mlflow.log_metrics(values, epoch, run_id=active.info.run_id)


@contextlib.contextmanager
def _wandb(run: RunFolder, config: Config) -> Iterator[Log]:
    from ray.air.integrations.wandb import setup_wandb

    with setup_wandb(
        dotted_settings(config),
        project=config.tracking.wandb,
        group=run.place.name,
        # A resumed run goes on with its curves.
        trial_id=fingerprint(run.place.uri, dotted_settings(config, for_key=True)),
        trial_name="train",
        dir=_wandb_dir(run),
    ) as active:
        yield lambda values, epoch: active.log(values | {"epoch": epoch})


def _wandb_dir(run: RunFolder) -> str:
    """Not a trial's folder, which Tune stores before W&B has written an offline run there."""
    return run.logs.path if run.place.is_local else tempfile.gettempdir()


def _first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]
