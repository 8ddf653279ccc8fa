"""Tune: a grid search over the model's decoding settings, on the validation set."""

from dataclasses import replace
from functools import partial
from typing import Any

from raycap.config import DecodeConfig, TrainingArguments, TuneConfig
from raycap.data.cache import DatasetIndex
from raycap.models.confidence import is_calibrated
from raycap.models.folder import ModelFolder
from raycap.progress import describe_settings, say
from raycap.runs import FORMAT_VERSION
from raycap.stages.context import Context
from raycap.stages.tune.confidence import calibrate_confidence
from raycap.stages.tune.length import of_wanted_length, towards_length
from raycap.storage import fingerprint

_MOST_WIDENINGS = 4


def tune(
    context: Context,
    config: TuneConfig,
    args: TrainingArguments,
    data: DatasetIndex,
    again: bool = False,
) -> DecodeConfig:
    """Store the settings with the best score in `model/`. Of equals, the narrowest beams win."""
    run, metric = context.run, args.train.select_by
    model, results = ModelFolder(run.model), run.tune_results
    inputs = [config.for_key(), args.decode.for_key(), args.train.validation_images]
    key = fingerprint(data.key, inputs)
    if not again and run.read(results).get("key") == key:
        if not is_calibrated(model.place):
            calibrate_confidence(context, data, args.train.validation_images)
        return model.decoding()

    from raycap.stages.tune.trials import run_trials

    run.tune.remove()
    args = replace(args, model=args.model.for_data(args.text, data.word_counts))
    capabilities, search = args.model.capabilities, partial(run_trials, context, args, data)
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
    model.remove_calibration()
    model.save_decoding(winner)
    results.write_json({"format_version": FORMAT_VERSION, "key": key, "best": best, "all": trials})
    chosen = describe_settings({name: best[name] for name in names}) or "no setting to tune"
    length = f" at {best['words']:.1f} words," if config.words else ""
    say(f"tune: validation {metric} {best[metric]:.3f}{length} with {chosen}")
    calibrate_confidence(context, data, args.train.validation_images)
    return winner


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
