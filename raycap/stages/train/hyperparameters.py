"""Search: trials of other training settings compete under ASHA, and the best becomes the model."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from raycap.config import SearchConfig
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runs.folder import FORMAT_VERSION, RunFolder
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.stages.prepare.held_out import held_out
from raycap.stages.tracking import Tracker
from raycap.training.plan import TrainingPlan


class Trial(NamedTuple):
    settings: dict[str, Any]  # What was drawn from the space.
    plan: TrainingPlan


def search(
    run: RunFolder, config: SearchConfig, trials: list[Trial], cluster: Cluster, tracker: Tracker
) -> None:
    """Leave the winner's checkpoints and curves as the run's own, and write the results last."""
    work, args = run.search / "work", trials[0].plan.args
    if not run.search_results.exists():
        # Kept at once, so that an interrupted copy goes on with the same winner.
        if not (verdict := work / "verdict.json").exists():
            rows = _run(run, config, trials, cluster, tracker)
            verdict.write_json(_choose_best(rows, args.train.select_by))
        best = (results := verdict.read_json())["best"]
        winner = RunFolder(work / str(best["trial"]))
        winner.tensorboard.copy_folder(run.tensorboard)
        for name in (phase.name for phase in args.phases):
            if (winner.checkpoints / name).is_dir():
                (winner.checkpoints / name).copy_folder(run.checkpoints / name, last="state.json")
        run.search_results.write_json(results)
        say(f"search: trial {best['trial']} wins, with {_describe(best['settings'])}")
    work.remove()


def _choose_best(trials: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    if not (succeeded := [row for row in trials if not row["failure"]]):
        raise RaycapError(f"search: every trial failed. The first: {trials[0]['failure']}.")
    # Trials that were stopped count only if none finished, and then by how far they came.
    best = max(
        succeeded, key=lambda row: (math.inf if row["finished"] else row["epoch"], row["score"])
    )
    return {"format_version": FORMAT_VERSION, "metric": metric, "best": best, "all": trials}


def _run(
    run: RunFolder, config: SearchConfig, trials: list[Trial], cluster: Cluster, tracker: Tracker
) -> list[dict[str, Any]]:
    from raycap.stages.train.asha import run_trials

    pool = pools.decoders(cluster.start(), cluster.resources, len(trials))
    cluster.require_shared(*trials[0].plan.inputs())
    validation, plans = held_out(trials[0].plan.data, "val", cluster), []
    say(f"search: {len(trials)} trials on {pool}")
    for number, (settings, plan) in enumerate(trials, 1):
        say(f"search trial {number}: {_describe(settings)}")
        folder = RunFolder(run.search / "work" / str(number)).checkpoints
        plans.append(replace(plan, folder=folder, validation=validation))
    draws, callbacks = [trial.settings for trial in trials], tracker.tune_callbacks()
    with cluster.needing(pool):
        return run_trials(config, plans, draws, pool, run.search, callbacks, cluster.log)


def _describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())
