"""Tune: a grid search over the decoding settings on the validation set, then calibration.

With `tune.words`, the grid moves until some setting writes captions of that mean length.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from raycap.config import DecodeConfig, Dial, TrainingArguments, TuneConfig
from raycap.data.cache import Block, DatasetIndex, first_images
from raycap.migrations import write_stored
from raycap.models.confidence import is_calibrated
from raycap.models.devices import best_device, setup_device
from raycap.models.folder import ModelFolder
from raycap.progress import describe_settings, say
from raycap.runtime import ActorStep, Pool, pools
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out
from raycap.storage import fingerprint
from raycap.training.calibration import MIN_IMAGES, calibrate

_MOST_WIDENINGS = 4
_MOST_VALIDATION_IMAGES, _MOST_TRAINING_IMAGES = 1000, 4096  # For calibration.

Row = dict[str, Any]  # A setting of the grid, with its scores.


def tune(
    context: Context,
    config: TuneConfig,
    args: TrainingArguments,
    data: DatasetIndex,
    again: bool = False,
) -> DecodeConfig:
    """Store the settings with the best score in `model/`. Of equals, the narrowest beams win.

    A starting model that was kept stays as it is, unless `again` or `tune.words` asks otherwise.
    """
    run, metric = context.run, args.train.select_by
    model, results = ModelFolder(run.model), run.tune_results
    inputs = [config.for_key(), args.decode.for_key(), args.train.validation_images]
    key = fingerprint(data.key, inputs)
    stays_as_it_is = run.keeps_start() and not config.words
    if not again and (stays_as_it_is or run.read(results).get("key") == key):
        if not is_calibrated(model.place):
            calibrate_confidence(context, data, args.train.validation_images)
        return model.decoding()

    from raycap.stages.tune.trials import run_trials

    run.tune.remove()
    if run.keeps_start():
        args = replace(args, model=model.config(), decode=model.decoding())
    args = replace(args, model=args.model.for_data(args.text, data.word_counts))
    capabilities = args.model.capabilities
    search = partial(run_trials, context, args, data)
    trials = search(config, run.tune)
    for number in range(1, 1 + _MOST_WIDENINGS):
        if not config.words or _of_wanted_length(trials, config):
            break
        nearer = _towards_length(trials, config, capabilities.dials)
        trials += [x for x in search(nearer, run.tune / f"nearer-{number}") if x not in trials]
    names = [name for name in config.grid(capabilities.settings) if name in trials[0]]
    trials.sort(key=lambda row: [row[name] for name in names])
    best = max(_eligible(trials, config), key=lambda row: row[metric])
    winner = args.decode.updated(**{name: best[name] for name in names})
    model.remove_calibration()
    model.save_decoding(winner)
    write_stored(results, {"key": key, "best": best, "all": trials})
    chosen = describe_settings({name: best[name] for name in names}) or "no setting to tune"
    length = f" at {best['words']:.1f} words," if config.words else ""
    say(f"tune: validation {metric} {best[metric]:.3f}{length} with {chosen}")
    calibrate_confidence(context, data, args.train.validation_images)
    return winner


def _eligible(trials: list[Row], config: TuneConfig) -> list[Row]:
    wanted = config.words
    if wanted is None:
        return trials
    if fitting := _of_wanted_length(trials, config):
        return fitting
    nearest = min(trials, key=lambda row: abs(row["words"] - wanted))
    say(
        f"Warning: tune.words: no setting wrote {wanted:g} words, so the nearest is kept. "
        "Raise tune.words_within, or raise the limits on length in `decode`."
    )
    return [nearest]


def _of_wanted_length(trials: list[Row], config: TuneConfig) -> list[Row]:
    return [row for row in trials if abs(row["words"] - config.words) <= config.words_within]


def _towards_length(trials: list[Row], config: TuneConfig, dials: dict[str, Dial]) -> TuneConfig:
    """A small grid: between the nearest trials on either side, or else beyond the nearest one."""
    wanted = config.words
    assert wanted
    # Of equally near ones, the one furthest along: a dial may have had no effect so far.
    by_nearness = sorted(
        trials,
        key=lambda row: (
            abs(row["words"] - wanted),
            np.sign(row["words"] - wanted) * sum(row.get(dial, 0) for dial in dials),
        ),
    )
    nearest = by_nearness[0]
    direction = np.sign(wanted - nearest["words"])
    across = next((row for row in by_nearness if (row["words"] - wanted) * direction > 0), None)
    grid = {name: [nearest[name]] for name in config.grid(nearest.keys() - {"words"})}
    for dial in dials.keys() & nearest.keys():
        low, high = dials[dial].limits
        end = across[dial] if across else nearest[dial] + direction * min(2, (high - low) / 4)
        steps = np.linspace(nearest[dial], end, 5 if across else 4)[1:4]
        grid[dial] = steps.clip(low, high).round(3).tolist()
    return config.model_copy(update=grid)


def calibrate_confidence(context: Context, data: DatasetIndex, validation_images: int) -> None:
    folder, cluster = ModelFolder(context.run.model), context.cluster
    count = min(data.size("val"), validation_images, _MOST_VALIDATION_IMAGES)
    if count < MIN_IMAGES:
        say(f"tune: confidence stays uncalibrated, as that needs {MIN_IMAGES} validation images")
        return
    say(f"tune: calibrating confidence on {count:,} validation images")
    train = data.blocks("train")[:: math.ceil(data.size("train") / _MOST_TRAINING_IMAGES)]
    blocks = train, first_images(held_out(data, "val", cluster), count)
    # Starting an actor, let alone Ray, would take longer than most of these jobs.
    if (cluster.is_own and not cluster.started) or cluster.one_node:
        Calibrator(folder, "cpu" if cluster.resources.gpu is False else str(best_device()))(blocks)
        torch.cuda.empty_cache()  # Or the driver would keep that memory from later workers.
    else:  # A head node may have neither a GPU nor the memory.
        pool = pools.decoders(cluster.start(), cluster.resources, 1)
        step = ActorStep(partial(Calibrator, folder, pool), pool)
        list(cluster.actors("calibrate", [blocks], step))


class Calibrator:
    def __init__(self, folder: ModelFolder, where: Pool | str) -> None:
        device = where if isinstance(where, str) else setup_device(where.gpus > 0, where.threads)
        self.folder, self.model = folder, folder.load_model().to(device)

    def __call__(self, blocks: tuple[list[Block], list[Block]]) -> None:
        calibrate(self.model, self.folder.decoding(), *blocks).save(self.folder.place)
