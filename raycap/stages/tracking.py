"""MLflow and Weights & Biases, through Ray's integrations. Only the driver talks to them."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raycap.config import Config, TrackingConfig
from raycap.errors import RaycapError, first_line
from raycap.progress import say
from raycap.runs.folder import RunFolder, dotted_settings
from raycap.storage import fingerprint

Log = Callable[[dict[str, float], int], None]


def check_tracking(tracking: TrackingConfig) -> None:
    for name, target in tracking.model_dump().items():
        if target and not importlib.util.find_spec(name):
            raise RaycapError(f"tracking.{name}: needs a package. Run `pip install {name}`.")


def _for_mlflow(values: dict[str, Any]) -> dict[str, Any]:
    """MLflow refuses a plus sign in a metric's name."""
    return {name.replace("+", "_"): value for name, value in values.items()}


@dataclass(frozen=True)
class Tracker:
    """It takes the whole config, as it records every setting."""

    run: RunFolder
    config: Config

    def tune_callbacks(self) -> list[Any]:
        callbacks: list[Any] = []
        tracking, name = self.config.tracking, self.run.place.name
        if tracking.mlflow:
            from ray.air.integrations.mlflow import MLflowLoggerCallback

            class Renaming(MLflowLoggerCallback):
                def log_trial_result(self, iteration: int, trial: Any, result: dict) -> None:
                    super().log_trial_result(iteration, trial, _for_mlflow(result))

            callbacks.append(Renaming(tracking.mlflow, experiment_name=name))
        if tracking.wandb:
            from ray.air.integrations.wandb import WandbLoggerCallback

            callbacks.append(WandbLoggerCallback(tracking.wandb, name, dir=self._wandb_dir()))
        return callbacks

    @contextlib.contextmanager
    def epoch_log(self) -> Iterator[Log]:
        """A service that cannot be reached at the start is an error, and later only a warning."""
        logs: dict[str, Log] = {}
        with contextlib.ExitStack() as stack:
            for name, start in (("mlflow", self._mlflow), ("wandb", self._wandb)):
                if getattr(self.config.tracking, name):
                    try:
                        logs[name] = stack.enter_context(start())
                    except Exception as error:  # Each has many kinds of its own.
                        raise RaycapError(f"tracking.{name}: {first_line(error)}") from error

            def log(values: dict[str, float], epoch: int) -> None:
                for name, send in logs.items():
                    try:
                        send(values, epoch)
                    except Exception as error:
                        say(f"Warning: tracking.{name} missed epoch {epoch}: {first_line(error)}")

            yield log

    @contextlib.contextmanager
    def _mlflow(self) -> Iterator[Log]:
        from ray.air.integrations.mlflow import setup_mlflow

        mlflow: Any = setup_mlflow(
            dotted_settings(self.config),
            self.config.tracking.mlflow,
            experiment_name=self.run.place.name,
            run_name="train",
            create_experiment_if_not_exists=True,
        )
        with mlflow.active_run() as active:
            # By its id, as the active run belongs to this thread alone.
            run_id = active.info.run_id
            yield lambda values, epoch: mlflow.log_metrics(
                _for_mlflow(values), epoch, run_id=run_id
            )

    @contextlib.contextmanager
    def _wandb(self) -> Iterator[Log]:
        from ray.air.integrations.wandb import setup_wandb

        # A resumed run goes on with its curves, and one with other data or settings has new ones.
        training = self.config.training
        dataset = self.run.read(self.run.record)["dataset"]
        settings = training.for_key(), [phase.for_key() for phase in training.phases]
        with setup_wandb(
            dotted_settings(self.config),
            project=self.config.tracking.wandb,
            group=self.run.place.name,
            trial_id=fingerprint(self.run.place.uri, dataset, settings),
            trial_name="train",
            dir=self._wandb_dir(),
        ) as active:
            yield lambda values, epoch: active.log(values | {"epoch": epoch})

    def _wandb_dir(self) -> str:
        """Where W&B writes. Tune would store a trial's folder before an offline run is in it."""
        return self.run.logs.path if self.run.place.is_local else tempfile.gettempdir()
