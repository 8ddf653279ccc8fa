"""The trials of the decoding search. An actor loads the model and features once, for them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ray import tune

from raycap.config import DecodeConfig, TrainingArguments, TuneConfig
from raycap.config.decoding import combinations
from raycap.data.cache import DatasetIndex, first_images, with_readers
from raycap.errors import RaycapError
from raycap.metrics.scorer import VALIDATION_METRICS, ValidationScorer
from raycap.models.devices import setup_device
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.runtime import Pool, pools
from raycap.runtime.experiments import best_of, run_experiment
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out
from raycap.storage import Location
from raycap.text.decompose import Decomposition


@dataclass(frozen=True)
class TrialInputs:
    """It travels through the object store, where the actors of a node share the features."""

    model: ModelFolder
    features: np.ndarray
    references: list[list[Decomposition]]
    args: TrainingArguments
    steps: list[dict[str, float]]  # The settings that every trial tries, one an iteration.
    pool: Pool


class DecodingTrial(tune.Trainable):
    def setup(self, config: dict[str, Any], inputs: TrialInputs) -> None:  # type: ignore[override]
        self.inputs = inputs
        device = setup_device(inputs.pool.gpus > 0, inputs.pool.threads)
        self.model = inputs.model.load_model().to(device)
        self.scorer = ValidationScorer(inputs.references)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.settings = [new_config | step for step in self.inputs.steps]
        grid = [self.inputs.args.decode.updated(**chosen, plain=True) for chosen in self.settings]
        self.captions = self.model.generate_grid(self.inputs.features, grid)
        self.rows: list[dict[str, Any]] = []
        return True

    def step(self) -> dict[str, Any]:
        inputs, chosen = self.inputs, self.settings[len(self.rows)]
        metric = inputs.args.train.select_by
        captions = [caption.parts.words() for caption in next(self.captions)]
        words = float(np.mean(list(map(len, captions))))
        row = chosen | self.scorer.score(captions) | {"words": words}
        self.rows.append(row)
        # Dashboards judge a trial by its last result, and show the first columns.
        best = max(self.rows, key=lambda row: row[metric])
        shown = (metric, "CIDEr", *inputs.steps[0], "words")
        so_far = {best_of(name): best[name] for name in shown}
        return so_far | row | {"done": len(self.rows) == len(inputs.steps)}


def run_trials(
    context: Context,
    args: TrainingArguments,
    data: DatasetIndex,
    config: TuneConfig,
    folder: Location,
) -> list[dict[str, Any]]:
    """A row for each setting of the grid, with its scores."""
    cluster = context.cluster
    grid, within = args.model.search_space(config, args.decode)
    trials, steps = len(combinations(grid)), combinations(within)
    pool = pools.decoders(cluster.start(), cluster.resources, trials)
    blocks = first_images(held_out(data, "val", cluster), args.train.validation_images)
    features = np.empty((sum(block.count for block in blocks), *data.shape), np.float16)
    references: list[list[Decomposition]] = []
    for samples in (block.read(reader) for block, reader in with_readers(blocks)):
        features[len(references) : len(references) + len(samples.parsed)] = samples.features
        references += [sample.parses for sample in samples.parsed]
    inputs = TrialInputs(ModelFolder(context.run.model), features, references, args, steps, pool)
    progress = Progress("tune", trials * len(steps), "settings")
    say(f"tune: {progress.total} settings on {len(features):,} validation images, on {pool}")
    rows: dict[str, dict[str, Any]] = {}  # By setting: a trial that is lost starts over.

    def collect(result: dict[str, Any]) -> None:
        setting = {name: result[name] for name in DecodeConfig.model_fields if name in result}
        progress.advance(str(setting) not in rows)
        rows[str(setting)] = setting | {
            name: result[name] for name in (*VALIDATION_METRICS, "words")
        }

    space = {name: tune.grid_search(choices) for name, choices in grid.items()}
    trainable = tune.with_parameters(DecodingTrial, inputs=inputs)
    callbacks = context.tracker.tune_callbacks()
    with progress:
        run_experiment(cluster, pool, folder, trainable, space, _name, collect, callbacks)
    if len(rows) != progress.total:
        raise RaycapError(f"Tuning failed: trials are missing. The details are in {cluster.log}.")
    return list(rows.values())


def _name(trial: Any) -> str:
    return ",".join(f"{name}={value}" for name, value in trial.config.items()) or "default"
