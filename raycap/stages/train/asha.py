"""The trials of the training search. Each runs the one loop on one worker, through all phases."""

from dataclasses import replace
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raycap.config import Phase, SearchConfig
from raycap.errors import Diverged, RaycapError
from raycap.models.devices import setup_device
from raycap.progress import describe_settings, say
from raycap.runs import RunFolder
from raycap.runtime import Pool, pools
from raycap.runtime.experiments import run_experiment
from raycap.stages.context import Context
from raycap.stages.prepare.stage import held_out
from raycap.storage import Location
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, loop


def run_trials(
    context: Context, config: SearchConfig, draws: list[dict[str, Any]], plans: list[TrainingPlan]
) -> list[dict[str, Any]]:
    """How far each trial came. They resume from their checkpoints."""
    cluster, folder, args, failures = context.cluster, context.run.search, plans[0].args, {}
    pool = pools.decoders(cluster.start(), cluster.resources, len(plans))
    cluster.require_shared(*plans[0].inputs())
    validation, trials = held_out(plans[0].data, "val", cluster), []
    say(f"search: {len(plans)} trials on {pool}")
    for number, plan in enumerate(plans, 1):
        say(f"search trial {number}: {describe_settings(draws[number - 1])}")
        checkpoints = RunFolder(folder / "work" / str(number)).checkpoints
        trials.append(replace(plan, folder=checkpoints, validation=validation))

    def on_result(result: dict[str, Any]) -> None:
        failures[result["trial"]] = result["failure"]
        news = f"epoch {result['epoch']}, best {args.train.select_by} {result['score']:.3f}"
        if result["fresh"]:
            say(f"search trial {result['trial']}: {result['failure'] or news}")

    epochs = sum(phase.epochs for phase in args.phases)
    asha = ASHAScheduler(
        time_attr="epoch",
        metric="score",
        mode="max",
        max_t=max(epochs, config.grace) + 1,
        grace_period=config.grace,
        reduction_factor=config.reduction,
    )
    trainable = tune.with_parameters(_trial, trials=trials, pool=pool)
    space = {"drawn": tune.grid_search([{"trial": n} | x for n, x in enumerate(draws, 1)])}
    callbacks = context.tracker.tune_callbacks()
    with cluster.needing(pool):
        cause = run_experiment(trainable, space, pool, folder, _name, on_result, callbacks, asha)
    if cause:
        details = f"The details are in {cluster.log}. The same command resumes."
        raise RaycapError(f"The search failed: {cause}\n{details}")
    return [
        {"trial": n, "settings": draws[n - 1], "failure": failures[n]} | _progress(trial)
        for n, trial in enumerate(trials, 1)
    ]


def _progress(trial: TrainingPlan) -> dict[str, Any]:
    """From its checkpoints: on a resume, ASHA may stop a trial that had finished before."""
    progress, phases = {"phase": "", "epoch": 0, "score": 0.0}, trial.args.phases
    for phase in phases:
        if (state := trial.checkpoints(phase).load_state()).history:
            progress = _after(state.epoch, phase, state, phases)
    return progress | {"finished": state.finished}


def _after(epoch: int, phase: Phase, state: TrainerState, phases: list[Phase]) -> dict[str, Any]:
    """Earlier phases count whole, so that trials of the same epoch are in the same phase."""
    before = sum(earlier.epochs for earlier in phases[: phases.index(phase)])
    score = max(row[state.metric] for row in state.history[:epoch])
    return {"phase": phase.name, "epoch": before + epoch, "score": score}


def _name(trial: Any) -> str:
    return f"trial-{trial.config['drawn']['trial']}"


def _trial(config: dict[str, Any], trials: list[TrainingPlan], pool: Pool) -> None:
    number = config["drawn"]["trial"]
    plan, phases = trials[number - 1], trials[number - 1].args.phases
    reporter = _Reporter(number, phases, RunFolder(plan.folder.parent).tensorboard)
    try:
        # ASHA starts afresh on a resume, so it is told of the earlier epochs again.
        for phase in phases:
            reporter.report(phase, plan.checkpoints(phase).load_state(), 1, fresh=False)
        device = setup_device(pool.gpus > 0, pool.threads)
        loop.train(plan, range(len(phases)), device, loop.read_locally, reporter)
    except (Diverged, torch.OutOfMemoryError) as error:  # Its settings are at fault.
        failed = {"failure": str(error).partition(". ")[0], "fresh": True}
        tune.report({"trial": number, "phase": "", "epoch": 0, "score": 0.0} | failed)
    finally:
        reporter.tensorboard.close()


class _Reporter:
    def __init__(self, number: int, phases: list[Phase], curves: Location) -> None:
        self.number, self.phases, self.tensorboard = number, phases, TensorBoardLogger(curves)
        self.on_step_end = self.tensorboard.on_step_end

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        self.tensorboard.on_epoch_end(phase, state, speed)
        self.report(phase, state, state.epoch, fresh=True)

    def report(self, phase: Phase, state: TrainerState, first: int, fresh: bool) -> None:
        """A phase that ends early fills its other epochs, or the next would be judged in them."""
        for epoch in range(first, 1 + (phase.epochs if state.finished else state.epoch)):
            about = {"trial": self.number, "failure": "", "fresh": fresh and epoch == first}
            tune.report(about | _after(epoch, phase, state, self.phases))
