"""The trials of the decoding search. An actor loads the model and features once, for them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import tune

from raycap.config import DecodeConfig
from raycap.errors import RaycapError
from raycap.metrics.scorer import METRICS, Scorer
from raycap.models.devices import setup_device
from raycap.models.folder import ModelFolder
from raycap.models.skeleton_key.generator import Generator, SkeletonPass
from raycap.progress import Progress
from raycap.runtime.capacity import Pool
from raycap.runtime.experiments import run_experiment
from raycap.storage import Location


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
        device = setup_device(shared.pool.gpus > 0, shared.pool.threads)
        self.writer = Generator([shared.model.decoder().to(device)])
        self.scorer = Scorer.of_texts(shared.references)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.skeleton_setting = new_config
        self.rows: list[dict[str, Any]] = []
        self.skeletons: list[SkeletonPass] = []
        return True

    def step(self) -> dict[str, Any]:
        shared, writer = self.shared, self.writer
        chosen = self.skeleton_setting | shared.attribute_settings[len(self.rows)]
        settings = shared.base.updated(**chosen)
        self.skeletons = self.skeletons or list(writer.skeletons([shared.features], settings))
        passes = (writer.finish(batch, settings) for batch in self.skeletons)
        captions = [best.parts.words() for batch in passes for best, *_ in batch]
        words = float(np.mean(list(map(len, captions))))
        row = chosen | self.scorer.score(captions) | {"words": words}
        self.rows.append(row)
        # Dashboards judge a trial by its last result, and show the first columns.
        best = max(self.rows, key=lambda row: row[shared.metric])
        shown = (shared.metric, *shared.attribute_settings[0], "words")
        so_far = {f"best_{name}": best[name] for name in shown}
        return so_far | row | {"done": len(self.rows) == len(shared.attribute_settings)}


def run_trials(
    shared: Shared,
    settings: list[dict[str, float]],
    folder: Location,
    callbacks: list[tune.Callback],
    progress: Progress,
    log: Location,
) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}  # By setting: a trial that is lost starts over.

    def collect(result: dict[str, Any]) -> None:
        setting = {name: result[name] for name in DecodeConfig.model_fields if name in result}
        progress.advance(str(setting) not in rows)
        rows[str(setting)] = setting | {name: result[name] for name in (*METRICS, "words")}

    values = {name: list(dict.fromkeys(row[name] for row in settings)) for name in settings[0]}
    space = {name: tune.grid_search(choices) for name, choices in values.items()}
    trainable = tune.with_parameters(DecodingTrial, shared=shared)
    cause = run_experiment(trainable, space, shared.pool, folder, _name, collect, callbacks)
    if len(rows) != progress.total:
        cause = cause or "trials are missing"
        raise RaycapError(f"Tuning failed: {cause}\nThe details are in {log}.")
    return list(rows.values())


def _name(trial: Any) -> str:
    return ",".join(f"{name}={value}" for name, value in trial.config.items())
