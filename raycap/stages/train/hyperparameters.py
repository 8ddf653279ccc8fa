"""Search: trials of other training settings compete under ASHA, and the best becomes the model."""

import math
from dataclasses import replace
from typing import Any

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.recipes import changed
from raycap.runs.folder import FORMAT_VERSION, RunFolder
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.stages.prepare.held_out import held_out
from raycap.stages.tracking import tune_callbacks
from raycap.training.plan import TrainingPlan


def variants(config: Config) -> list[Config]:
    """The config of each trial. Raises if one of them, or an end of a range, is not valid."""
    if not config.search.space:
        return []
    for name, choices in config.search.space.items():
        for value in choices.extremes:
            changed(config, {name: value}, "search.space")
    return [changed(config, drawn, "search.space") for drawn in config.search.draws(config.seed)]


def search(run: RunFolder, training: TrainingPlan, cluster: Cluster) -> None:
    """Leave the winner's checkpoints and curves as the run's own, and write the results last."""
    work = run.search / "work"
    if not run.search_results.exists():
        # Kept at once, so that an interrupted copy goes on with the same winner.
        if not (verdict := work / "verdict.json").exists():
            verdict.write_json(_judged(_run(run, training, cluster), training.config))
        best = (results := verdict.read_json())["best"]
        winner = RunFolder(work / str(best["trial"]))
        winner.tensorboard.copy_folder(run.tensorboard)
        for name in (phase.name for phase in training.config.phases):
            if (winner.checkpoints / name).is_dir():
                (winner.checkpoints / name).copy_folder(run.checkpoints / name, last="state.json")
        run.search_results.write_json(results)
        say(f"search: trial {best['trial']} wins, with {_described(best['settings'])}")
    work.remove()


def _judged(trials: list[dict[str, Any]], config: Config) -> dict[str, Any]:
    if not (sound := [row for row in trials if not row["failure"]]):
        raise RaycapError(f"search: every trial failed. The first: {trials[0]['failure']}.")
    # Trials that were stopped count only if none finished, and then by how far they came.
    best = max(sound, key=lambda row: (math.inf if row["finished"] else row["epoch"], row["score"]))
    metric = config.train.select_by
    return {"format_version": FORMAT_VERSION, "metric": metric, "best": best, "all": trials}


def _run(run: RunFolder, training: TrainingPlan, cluster: Cluster) -> list[dict[str, Any]]:
    config, draws = training.config, training.config.search.draws(training.config.seed)
    pool = pools.decoders(cluster.start(), config.resources, len(draws))
    cluster.require_shared(*training.inputs())
    training = replace(training, validation=held_out(training.data, "val", cluster))

    from raycap.stages.train.asha import run_trials

    say(f"search: {len(draws)} trials on {pool}")
    for number, settings in enumerate(draws, 1):
        say(f"search trial {number}: {_described(settings)}")
    trials = [replace(training, config=variant) for variant in variants(config)]
    with cluster.needing(pool):
        callbacks = tune_callbacks(run, config.tracking)
        return run_trials(trials, draws, pool, run.search, callbacks, cluster.log)


def _described(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())
