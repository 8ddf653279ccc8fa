"""The trials of the decoding search. An actor loads the model and features once, for them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import tune

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.metrics.scorer import Scorer
from raycap.models.decoders import Skeletons, in_batches
from raycap.models.devices import claim_device
from raycap.models.folder import ModelFolder
from raycap.progress import Progress
from raycap.stages.cluster import Pool
from raycap.stages.embedded import environment
from raycap.storage import Location


@dataclass(frozen=True)
class Shared:
    """It travels through the object store, where the actors of a node share the features."""

    model: ModelFolder
    features: np.ndarray
    references: list[list[str]]
    base: DecodeConfig
    attribute_settings: list[dict[str, float]]
    pool: Pool


class DecodingTrial(tune.Trainable):
    def setup(self, config: dict[str, Any], shared: Shared) -> None:  # type: ignore[override]
        self.shared = shared
        device = claim_device(shared.pool.gpus > 0, shared.pool.threads)
        self.decoder = shared.model.decoder().to(device)
        self.scorer = Scorer.of_texts(shared.references)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.skeleton_setting = new_config["skeleton"]
        self.skeletons: list[Skeletons] = []
        return True

    def step(self) -> dict[str, Any]:
        shared, decoder = self.shared, self.decoder
        chosen = self.skeleton_setting | shared.attribute_settings[self.iteration]
        settings = shared.base.updated(**chosen)
        self.skeletons = self.skeletons or [
            decoder.decode_skeletons(batch, settings) for batch in in_batches(shared.features)
        ]
        passes = (decoder.decode_attributes(batch, settings) for batch in self.skeletons)
        captions = [caption.parts.words() for batch in passes for caption in batch]
        words = float(np.mean(list(map(len, captions))))
        row = chosen | self.scorer.score(captions) | {"words": words}
        return {"decoding": row, "done": self.iteration + 1 == len(shared.attribute_settings)}


class _Collector(tune.Callback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.rows: list[dict[str, Any]] = []

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any
    ) -> None:
        self.rows.append(dict(result["decoding"]))
        self.progress.advance()

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its callbacks for a restore that raycap never asks for; a bar holds locks.
        return {}


def run_trials(
    shared: Shared,
    skeleton_settings: list[dict[str, float]],
    folder: Location,
    progress: Progress,
    log: Location,
) -> list[dict[str, Any]]:
    pool, collector = shared.pool, _Collector(progress)
    trainable = tune.with_parameters(DecodingTrial, shared=shared)
    tuner = tune.Tuner(
        tune.with_resources(trainable, {"CPU": pool.cpus, "GPU": pool.gpus}),
        param_space={"skeleton": tune.grid_search(skeleton_settings)},
        tune_config=tune.TuneConfig(
            reuse_actors=True,
            max_concurrent_trials=pool.size,
            trial_dirname_creator=_folder_name,
        ),
        run_config=tune.RunConfig(
            name="trials",
            storage_path=str(folder),
            verbose=0,
            callbacks=[collector],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            failure_config=tune.FailureConfig(fail_fast=True),
        ),
    )
    # Tune would swallow a first Ctrl-C and return a partial search as if it were whole.
    with environment({"TUNE_DISABLE_SIGINT_HANDLER": "1"}):
        errors = tuner.fit().errors
    if len(collector.rows) != progress.total:
        cause = str(errors[0]).strip().splitlines()[-1] if errors else "trials are missing"
        raise RaycapError(f"Tuning failed: {cause}\nThe details are in {log}.")
    return collector.rows


def _folder_name(trial: Any) -> str:
    return ",".join(f"{name}={value}" for name, value in trial.config["skeleton"].items())
