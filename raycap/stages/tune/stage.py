"""Tune: a grid search over the model's decoding settings, on the validation set."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from raycap.config import DecodeConfig, TrainingArguments, TuneConfig
from raycap.config.decoding import Grid
from raycap.data.cache.index import DatasetIndex, first_images, with_readers
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.runs.folder import FORMAT_VERSION, RunFolder
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.stages.prepare.held_out import held_out
from raycap.stages.tracking import Tracker
from raycap.stages.tune.length import of_wanted_length, towards_length
from raycap.storage import Location, fingerprint

_MOST_WIDENINGS = 4


def tune(
    run: RunFolder,
    config: TuneConfig,
    args: TrainingArguments,
    data: DatasetIndex,
    cluster: Cluster,
    tracker: Tracker,
    again: bool = False,
) -> DecodeConfig:
    """Store the settings with the best score in `model/`. Of equals, the narrowest beams win."""
    model, results, metric = ModelFolder(run.model), run.tune_results, args.train.select_by
    inputs = [config.for_key(), args.decode.for_key(), args.train.validation_images]
    key = fingerprint(data.key, inputs)
    if not again and results.exists() and results.read_versioned(FORMAT_VERSION)["key"] == key:
        return model.decoding()
    run.tune.remove()
    capabilities, search = (
        args.model.capabilities,
        partial(_search, model, args, data, cluster, tracker),
    )
    trials = search(config, run.tune)
    for number in range(1, 1 + _MOST_WIDENINGS):
        if not config.words or of_wanted_length(trials, config):
            break
        nearer = towards_length(trials, config, capabilities.dials)
        trials += [x for x in search(nearer, run.tune / f"nearer-{number}") if x not in trials]
    names = [name for name in config.grid(capabilities.settings) if name in trials[0]]
    trials.sort(key=lambda row: [row[name] for name in names])
    best = max(_eligible(trials, config), key=lambda row: row[metric])
    winner = args.decode.updated(**{name: best[name] for name in names})
    model.save_decoding(winner)
    results.write_json({"format_version": FORMAT_VERSION, "key": key, "best": best, "all": trials})
    chosen = ", ".join(f"{name} {best[name]}" for name in names) or "no setting to tune"
    length = f" at {best['words']:.1f} words," if config.words else ""
    say(f"tune: validation {metric} {best[metric]:.3f}{length} with {chosen}")
    return winner


def combinations(grid: Grid) -> list[dict[str, float]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _eligible(trials: list[dict[str, Any]], config: TuneConfig) -> list[dict[str, Any]]:
    if (wanted := config.words) is None:
        return trials
    if fitting := of_wanted_length(trials, config):
        return fitting
    nearest = min(trials, key=lambda row: abs(row["words"] - wanted))
    say(
        f"Warning: tune.words: no setting wrote {wanted:g} words, so the nearest is kept. "
        "Raise tune.words_within, or raise the limits on length in `decode`."
    )
    return [nearest]


def _search(
    model: ModelFolder,
    args: TrainingArguments,
    data: DatasetIndex,
    cluster: Cluster,
    tracker: Tracker,
    config: TuneConfig,
    folder: Location,
) -> list[dict[str, Any]]:
    from raycap.stages.tune.trials import TrialInputs, run_trials

    space, within = args.model.search_space(config, args.decode)
    trials, steps = len(combinations(space)), combinations(within)
    pool = pools.decoders(cluster.start(), cluster.resources, trials)
    blocks = first_images(held_out(data, "val", cluster), args.train.validation_images)
    features = np.empty((sum(block.count for block in blocks), *data.shape), np.float16)
    references: list[list[str]] = []
    for samples in (block.read(reader) for block, reader in with_readers(blocks)):
        features[len(references) : len(references) + len(samples.parsed)] = samples.features
        references += [sample.entry.captions for sample in samples.parsed]
    inputs = TrialInputs(
        model, features, references, args.decode, steps, args.train.select_by, pool
    )
    total = trials * len(steps)
    say(f"tune: {total} settings on {len(features):,} validation images, on {pool}")
    with cluster.needing(pool), Progress("tune", total, "settings") as progress:
        return run_trials(inputs, space, folder, tracker.tune_callbacks(), progress, cluster.log)
