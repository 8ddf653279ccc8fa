"""Running a Ray Tune experiment whose results go to the driver, and whose files go to the run."""

import tempfile
from collections.abc import Callable
from typing import Any

from ray import tune

from raycap.errors import RaycapError
from raycap.runtime.cluster import Cluster
from raycap.runtime.embedded import environment
from raycap.runtime.pools import Pool
from raycap.storage import Location
from raycap.storage.location import as_filesystem

_EXPERIMENT = "trials"
_RESTARTS_OF_A_TRIAL = 3


class _ResultCallback(tune.Callback):
    def __init__(self, on_result: Callable[[dict[str, Any]], None]) -> None:
        self.on_result = on_result

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        self.on_result(result)

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its callbacks for a restore that raycap never asks for; a bar holds locks.
        return {}


def best_of(name: str) -> str:
    """What a trial calls that column of its best result. TensorBoard loses names with a plus."""
    return f"best_{name.replace('+', '_')}"


def run_experiment(
    cluster: Cluster,
    pool: Pool,
    folder: Location,
    trainable: Any,
    space: dict[str, Any],
    name: Callable[[Any], str],
    on_result: Callable[[dict[str, Any]], None],
    callbacks: list[tune.Callback],
    **options: Any,
) -> None:
    """`name` names a trial, `on_result` gets every result, and `options` go to the TuneConfig."""
    # Only the driver writes Tune's files. Copied from there, they need no second client for S3.
    # Tune would swallow a first Ctrl-C and return a partial search as if it were whole.
    with (
        cluster.needing(pool),
        tempfile.TemporaryDirectory(prefix="raycap-tune-") as scratch,
        environment({"TUNE_DISABLE_SIGINT_HANDLER": "1"}),
    ):
        sized: Any = tune.with_resources(trainable, {"CPU": pool.cpus, "GPU": pool.gpus})
        sized.__qualname__ = trainable.__name__  # What Ray's dashboard calls the actors.
        tuner = tune.Tuner(
            sized,
            param_space=space,
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                max_concurrent_trials=pool.size,
                trial_name_creator=name,
                trial_dirname_creator=name,
                **options,
            ),
            run_config=tune.RunConfig(
                name=_EXPERIMENT,
                storage_path=scratch,
                verbose=0,
                callbacks=[_ResultCallback(on_result), *callbacks],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=_RESTARTS_OF_A_TRIAL),
            ),
        )
        errors = tuner.fit().errors
        Location(scratch).copy_folder(folder)
    if errors:
        raise RaycapError(
            f"A trial of Ray Tune failed: {str(errors[0]).strip().splitlines()[-1]}\n"
            f"The details are in {cluster.log}. The same command resumes."
        )


def read_results(folder: Location, metric: str) -> tune.ResultGrid:
    """Of the experiment that was run into `folder`. A higher `metric` is better."""
    files, path = as_filesystem(folder / _EXPERIMENT)
    try:
        analysis = tune.ExperimentAnalysis(
            path, storage_filesystem=files, default_metric=metric, default_mode="max"
        )
    except ValueError as error:
        raise RaycapError(f"{folder}: lacks Ray Tune's files. See its results.json.") from error
    return tune.ResultGrid(analysis)
