"""Tune: beam sizes and γ, searched on the validation set with Ray Tune.

A trial is one skeleton setting, and its iterations are the attribute settings. So each skeleton is
decoded once, which is most of the cost.
"""

import itertools
from typing import Any

import numpy as np

from raycap.config import Config, DecodeConfig, TuneConfig
from raycap.data.cache.index import DatasetIndex, first_images, with_readers
from raycap.models.folder import ModelFolder
from raycap.progress import Progress, say
from raycap.runs.folder import RunFolder
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.stages.prepare.held_out import held_out
from raycap.stages.tracking import tune_callbacks
from raycap.stages.tune.length import of_wanted_length, towards_length
from raycap.storage import Location, fingerprint

FORMAT_VERSION = 1
_MOST_WIDENINGS = 4
_SKELETON = ("skeleton_beam", "skeleton_gamma")
_ATTRIBUTES = ("attribute_beam", "attribute_gamma")
_SEARCHED = (*_SKELETON, *_ATTRIBUTES, "stop_threshold")


def tune(
    run: RunFolder, config: Config, data: DatasetIndex, cluster: Cluster, again: bool = False
) -> DecodeConfig:
    """Store the settings with the best score in `model/`. Of equals, the narrowest beams win."""
    model, results = ModelFolder(run.model), run.tune / "results.json"
    inputs = [config.tune.for_key(), config.decode.for_key(), config.train.validation_images]
    key = fingerprint(data.key, inputs)
    if not again and results.exists() and results.read_versioned(FORMAT_VERSION)["key"] == key:
        return model.decoding()
    run.tune.remove()
    trials = _search(run, config, data, cluster, run.tune)
    for number in range(1, 1 + _MOST_WIDENINGS):
        if not config.tune.words or of_wanted_length(trials, config.tune):
            break
        nearer = config.model_copy(update={"tune": towards_length(trials, config.tune)})
        more = _search(run, nearer, data, cluster, run.tune / f"nearer-{number}")
        trials += [row for row in more if row not in trials]
    trials.sort(key=lambda row: [row.get(name, 0) for name in _SEARCHED])
    metric = config.train.select_by
    best = max(_eligible(trials, config.tune), key=lambda row: row[metric])
    chosen = {name: best[name] for name in _SEARCHED if name in best}
    winner = config.decode.updated(**chosen)
    model.save_decoding(winner)
    results.write_json({"format_version": FORMAT_VERSION, "key": key, "best": best, "all": trials})
    described = ", ".join(f"{name} {value}" for name, value in chosen.items())
    length = f" at {best['words']:.1f} words," if config.tune.words else ""
    say(f"tune: validation {metric} {best[metric]:.3f}{length} with {described}")
    return winner


def _eligible(trials: list[dict[str, Any]], config: TuneConfig) -> list[dict[str, Any]]:
    if (wanted := config.words) is None:
        return trials
    if fitting := of_wanted_length(trials, config):
        return fitting
    nearest = min(trials, key=lambda row: abs(row["words"] - wanted))
    say(
        f"Warning: tune.words: no setting wrote {wanted:g} words, so the nearest is kept. "
        "Raise tune.words_within, or see whether decode.skeleton_words is in the way."
    )
    return [nearest]


def _grid(config: TuneConfig, names: tuple[str, ...]) -> list[dict[str, float]]:
    values = (sorted(set(getattr(config, name)), reverse=True) for name in names)
    # Widest beams first: the slow trials should not be the last to start.
    return [dict(zip(names, chosen, strict=True)) for chosen in itertools.product(*values)]


def skeleton_settings(config: Config) -> list[dict[str, float]]:
    stopping = ("stop_threshold",) if config.model.level == "paragraph" else ()
    # A beam is never narrower than the candidates that it has to give.
    least = config.decode.candidates if config.model.decoder == "skeleton" else 1
    beams = [max(beam, least) for beam in config.tune.skeleton_beam]
    return _grid(config.tune.model_copy(update={"skeleton_beam": beams}), _SKELETON + stopping)


def _search(
    run: RunFolder, config: Config, data: DatasetIndex, cluster: Cluster, folder: Location
) -> list[dict[str, Any]]:
    skeletons = skeleton_settings(config)
    attributes = _grid(config.tune, _ATTRIBUTES) if config.model.decoder == "skeleton" else [{}]
    pool = pools.decoders(cluster.start(), config.resources, len(skeletons))

    from raycap.stages.tune.trials import Shared, run_trials

    blocks = first_images(held_out(data, "val", cluster), config.train.validation_images)
    features = np.empty((sum(block.count for block in blocks), *data.shape), np.float16)
    references: list[list[str]] = []
    for rows in (block.read(reader) for block, reader in with_readers(blocks)):
        features[len(references) : len(references) + len(rows.parsed)] = rows.features
        references += [row.entry.captions for row in rows.parsed]
    model, metric = ModelFolder(run.model), config.train.select_by
    shared = Shared(model, features, references, config.decode, attributes, metric, pool)
    total = len(skeletons) * len(attributes)
    say(f"tune: {total} settings on {len(features):,} validation images, on {pool}")
    callbacks = tune_callbacks(run, config.tracking)
    with cluster.needing(pool), Progress("tune", total, "settings") as progress:
        return run_trials(shared, skeletons, folder, callbacks, progress, cluster.log)
