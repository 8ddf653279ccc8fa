"""The trials of the decoding search. An actor loads the model and features once, for them all."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import tune

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.metrics.scorer import METRICS, Scorer
from raycap.models.decoders import Skeletons, in_batches
from raycap.models.devices import claim_device
from raycap.models.folder import ModelFolder
from raycap.progress import Progress
from raycap.stages.capacity import Pool
from raycap.stages.embedded import environment
from raycap.storage import Location

_RESTARTS_OF_A_TRIAL = 3


@dataclass(frozen=True)
class Shared:
    """It travels through the object store, where the actors of a node share the features."""

    model: ModelFolder
    features: np.ndarray
    references: list[list[str]]
    base: DecodeConfig
    attribute_settings: list[dict[str, float]]
    metric: str
    pool: Pool


class DecodingTrial(tune.Trainable):
    def setup(self, config: dict[str, Any], shared: Shared) -> None:  # type: ignore[override]
        self.shared = shared
        device = claim_device(shared.pool.gpus > 0, shared.pool.threads)
        self.decoder = shared.model.decoder().to(device)
        self.scorer = Scorer.of_texts(shared.references)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.skeleton_setting = new_config
        self.rows: list[dict[str, Any]] = []
        self.skeletons: list[Skeletons] = []
        return True

    def step(self) -> dict[str, Any]:
        shared, decoder = self.shared, self.decoder
        chosen = self.skeleton_setting | shared.attribute_settings[len(self.rows)]
        settings = shared.base.updated(**chosen)
        self.skeletons = self.skeletons or [
            decoder.decode_skeletons(batch, settings) for batch in in_batches(shared.features)
        ]
        passes = (decoder.decode_attributes(batch, settings) for batch in self.skeletons)
        captions = [caption.parts.words() for batch in passes for caption in batch]
        words = float(np.mean(list(map(len, captions))))
        row = chosen | self.scorer.score(captions) | {"words": words}
        self.rows.append(row)
        # Dashboards judge a trial by its last result, and show the first columns.
        best = max(self.rows, key=lambda row: row[shared.metric])
        shown = (shared.metric, *shared.attribute_settings[0], "words")
        so_far = {f"best_{name}": best[name] for name in shown}
        return so_far | row | {"done": len(self.rows) == len(shared.attribute_settings)}


class _Collector(tune.Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.rows: dict[str, dict[str, Any]] = {}  # By setting: a trial that is lost starts over.

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        setting = {name: result[name] for name in DecodeConfig.model_fields if name in result}
        self.progress.advance(str(setting) not in self.rows)
        self.rows[str(setting)] = setting | {name: result[name] for name in (*METRICS, "words")}

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its callbacks for a restore that raycap never asks for; a bar holds locks.
        return {}


def run_trials(
    shared: Shared,
    skeleton_settings: list[dict[str, float]],
    folder: Location,
    callbacks: list[tune.Callback],
    progress: Progress,
    log: Location,
) -> list[dict[str, Any]]:
    collector = _Collector(progress)
    # Only the driver writes Tune's files. Copied from there, they need no second client for S3.
    # Tune would swallow a first Ctrl-C and return a partial search as if it were whole.
    with (
        tempfile.TemporaryDirectory(prefix="raycap-tune-") as scratch,
        environment({"TUNE_DISABLE_SIGINT_HANDLER": "1"}),
    ):
        errors = _tuner(shared, skeleton_settings, scratch, [collector, *callbacks]).fit().errors
        Location(scratch).copy_folder(folder)
    if len(collector.rows) != progress.total:
        cause = str(errors[0]).strip().splitlines()[-1] if errors else "trials are missing"
        raise RaycapError(f"Tuning failed: {cause}\nThe details are in {log}.")
    return list(collector.rows.values())


def _tuner(
    shared: Shared, settings: list[dict[str, float]], folder: str, callbacks: list[tune.Callback]
) -> tune.Tuner:
    pool, trainable = shared.pool, tune.with_parameters(DecodingTrial, shared=shared)
    values = {name: list(dict.fromkeys(row[name] for row in settings)) for name in settings[0]}
    return tune.Tuner(
        tune.with_resources(trainable, {"CPU": pool.cpus, "GPU": pool.gpus}),
        param_space={name: tune.grid_search(choices) for name, choices in values.items()},
        tune_config=tune.TuneConfig(
            reuse_actors=True,
            max_concurrent_trials=pool.size,
            trial_name_creator=_name,
            trial_dirname_creator=_name,
        ),
        run_config=tune.RunConfig(
            name="trials",
            storage_path=folder,
            verbose=0,
            callbacks=callbacks,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            failure_config=tune.FailureConfig(max_failures=_RESTARTS_OF_A_TRIAL),
        ),
    )


def _name(trial: Any) -> str:
    return ",".join(f"{name}={value}" for name, value in trial.config.items())
