"""The trials of the training search. Each runs the one loop on one worker, through all phases."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raycap.config import Config, Phase
from raycap.errors import Diverged, RaycapError
from raycap.models.devices import setup_device
from raycap.progress import say
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runtime import Pool, pools
from raycap.runtime.experiments import run_experiment
from raycap.stages.context import Context
from raycap.stages.prepare.stage import held_out
from raycap.stages.train.searcher import RecordingSearcher
from raycap.stages.train.tune_objects import METRIC, MODE, TuneObjects, mode_of
from raycap.storage import Location
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, loop

_UNTRAINED: dict[str, Any] = {"phase": "", "epoch": 0, "score": 0.0}


def run_trials(
    context: Context, config: Config, plan: TrainingPlan, objects: TuneObjects
) -> list[dict[str, Any]]:
    """How far each trial came. They resume from their checkpoints."""
    cluster, folder, failures = context.cluster, context.run.search, {}
    searcher = RecordingSearcher(config, objects, folder / "work" / "draws.json")
    pool = pools.decoders(cluster.start(), cluster.resources, searcher.total)
    cluster.require_shared(*plan.inputs())
    plan = replace(plan, validation=held_out(plan.data, "val", cluster))
    plan_of = partial(_plan_of, config, plan, folder / "work")
    say(f"search: {searcher.total} trials on {pool}")

    def on_result(result: dict[str, Any]) -> None:
        failures[result["trial"]] = result["failure"]
        news = f"epoch {result['epoch']}, best {config.train.select_by} {result['score']:.3f}"
        if result["fresh"]:
            say(f"search trial {result['trial']}: {result['failure'] or news}")

    scheduler = objects.scheduler or _asha(config)
    # It takes neither if it already has one of those that it is given.
    scheduler.set_search_properties(
        None if scheduler.metric else METRIC, None if mode_of(scheduler) else MODE
    )
    trainable = tune.with_parameters(_trial, plan_of=plan_of, pool=pool)
    options = {"scheduler": scheduler, "search_alg": searcher, "num_samples": searcher.total}
    callbacks = context.tracker.tune_callbacks()
    with cluster.needing(pool):
        cause = run_experiment(trainable, {}, pool, folder, _name, on_result, callbacks, **options)
    if cause:
        details = f"The details are in {cluster.log}. The same command resumes."
        raise RaycapError(f"The search failed: {cause}\n{details}")
    rows = []
    for n, drawn in enumerate(searcher.draws, 1):
        progress = _UNTRAINED | {"finished": False}
        with contextlib.suppress(_Unfit):
            progress = _progress(plan_of(n, drawn))
        rows.append({"trial": n, "settings": drawn, "failure": failures[n]} | progress)
    return rows


def _asha(config: Config) -> ASHAScheduler:
    epochs, search = sum(phase.epochs for phase in config.training.phases), config.search
    return ASHAScheduler(
        time_attr="epoch",
        max_t=max(epochs, search.grace) + 1,
        grace_period=search.grace,
        reduction_factor=search.reduction,
    )


class _Unfit(RaycapError):
    """A domain gave a trial settings that are not valid."""


def _plan_of(
    config: Config, plan: TrainingPlan, work: Location, number: int, drawn: dict[str, Any]
) -> TrainingPlan:
    try:
        own = changed(config, drawn, "search.space")
        own.model.check_data(own.text, plan.data.word_counts)
    except RaycapError as error:
        raise _Unfit(str(error)) from None
    return replace(plan, args=own.training, folder=RunFolder(work / str(number)).checkpoints)


def _progress(trial: TrainingPlan) -> dict[str, Any]:
    """From its checkpoints: on a resume, ASHA may stop a trial that had finished before."""
    progress, phases = _UNTRAINED, trial.args.phases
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
    return f"trial-{trial.config['trial']}"


def _trial(
    config: dict[str, Any], plan_of: Callable[[int, dict[str, Any]], TrainingPlan], pool: Pool
) -> None:
    number = (drawn := dict(config)).pop("trial")
    try:
        _train(number, plan_of(number, drawn), pool)
    except (_Unfit, Diverged, torch.OutOfMemoryError) as error:  # Its settings are at fault.
        failed = {"failure": str(error).partition(". ")[0], "fresh": True}
        tune.report({"trial": number} | _UNTRAINED | failed)


def _train(number: int, plan: TrainingPlan, pool: Pool) -> None:
    phases = plan.args.phases
    reporter = _Reporter(number, phases, RunFolder(plan.folder.parent).tensorboard)
    with contextlib.closing(reporter.tensorboard):
        # The scheduler starts afresh on a resume, so it is told of the earlier epochs again.
        for phase in phases:
            reporter.report(phase, plan.checkpoints(phase).load_state(), 1, fresh=False)
        device = setup_device(pool.gpus > 0, pool.threads)
        loop.train(plan, range(len(phases)), device, loop.read_locally, reporter)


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
