"""Search: trials of other training settings compete, and the best becomes the model."""

import math
from typing import Any

from raycap.config import Config
from raycap.errors import RaycapError
from raycap.progress import describe_settings, say
from raycap.runs import FORMAT_VERSION, RunFolder
from raycap.stages.context import Context
from raycap.stages.train.tune_objects import TuneObjects
from raycap.training import TrainingPlan


def search(context: Context, config: Config, plan: TrainingPlan, objects: TuneObjects) -> None:
    """Leave the winner's checkpoints and curves as the run's own, and write the results last."""
    run, work, args = context.run, context.run.search / "work", plan.args
    if not run.search_results.exists():
        # Kept at once, so that an interrupted copy goes on with the same winner.
        if not (verdict := work / "verdict.json").exists():
            from raycap.stages.train.trials import run_trials

            rows = run_trials(context, config, plan, objects)
            verdict.write_json(_choose_best(rows, args.train.select_by))
        best = (results := verdict.read_json())["best"]
        winner = RunFolder(work / str(best["trial"]))
        winner.tensorboard.copy_folder(run.tensorboard)
        for name in (phase.name for phase in args.phases):
            if (winner.checkpoints / name).is_dir():
                (winner.checkpoints / name).copy_folder(run.checkpoints / name, last="state.json")
        run.search_results.write_json(results)
        say(f"search: trial {best['trial']} wins, with {describe_settings(best['settings'])}")
    work.remove()


def _choose_best(trials: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    if not (succeeded := [row for row in trials if not row["failure"]]):
        raise RaycapError(f"search: every trial failed. The first: {trials[0]['failure']}.")
    # Trials that were stopped count only if none finished, and then by how far they came.
    best = max(
        succeeded, key=lambda row: (math.inf if row["finished"] else row["epoch"], row["score"])
    )
    return {"format_version": FORMAT_VERSION, "metric": metric, "best": best, "all": trials}
