"""The trials of the training search. Each runs the one loop on one worker, through all phases.

Tune's own restore is not used, as it fails with some searchers. A resumed search starts a new
experiment, whose trials get their recorded settings and go on from their checkpoints.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.tune.search.variant_generator import generate_variants

from raycap.config import Config, Phase
from raycap.config.search import Settings
from raycap.errors import Diverged, EmptyCaption, RaycapError
from raycap.models.devices import setup_device
from raycap.progress import describe_settings, say
from raycap.recipes import changed
from raycap.runs import RunFolder
from raycap.runtime import Pool, pools
from raycap.runtime.experiments import run_experiment
from raycap.runtime.feed import node_cache
from raycap.runtime.internals import mode_of
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out
from raycap.stages.train.tune_objects import METRIC, MODE, TuneObjects
from raycap.storage import Location
from raycap.training import TensorBoardLogger, TrainerState, TrainingPlan, loop
from raycap.training.feed import read_locally

_UNTRAINED: dict[str, Any] = {"phase": "", "epoch": 0, "score": 0.0}


def run_trials(
    context: Context, config: Config, plan: TrainingPlan, objects: TuneObjects
) -> list[dict[str, Any]]:
    """A row for each trial, with its settings and how far it came."""
    cluster, folder = context.cluster, context.run.search
    failures: dict[int, str] = {}
    searcher = RecordingSearcher(config, objects, folder / "work" / "draws.json")
    pool = pools.decoders(cluster.start(), cluster.resources, searcher.total)
    cluster.require_shared(*plan.inputs())
    plan = replace(plan, validation=held_out(plan.data, "val", cluster))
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
    options = {"scheduler": scheduler, "search_alg": searcher, "num_samples": searcher.total}
    callbacks = context.tracker.tune_callbacks()
    with node_cache() as cache:
        plan_of = partial(_plan_of, config, replace(plan, cache=cache), folder / "work")
        trainable = tune.with_parameters(_trial, plan_of=plan_of, pool=pool)
        run_experiment(cluster, pool, folder, trainable, {}, _name, on_result, callbacks, **options)
    rows = []
    for n, drawn in enumerate(searcher.draws, 1):
        progress = _UNTRAINED | {"finished": False}
        with contextlib.suppress(_InvalidSettings):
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


class RecordingSearcher(Searcher):
    """First the recorded trials, then those of the user's searcher or else random ones."""

    def __init__(self, config: Config, objects: TuneObjects, record: Location) -> None:
        super().__init__(METRIC, MODE)
        self.record, self.inner = record, objects.searcher
        self.draws: list[Settings] = record.read_json() if record.exists() else []
        self.recorded = len(self.draws)
        self.numbers: dict[str, int] = {}  # By Tune's id of a trial.
        if self.inner:
            self.inner.set_search_properties(METRIC, MODE, objects.space(config))
            self.total = config.search.trials
        else:
            generator = np.random.default_rng(config.seed)

            def add_domains(settings: Settings) -> list[Settings]:
                variants = generate_variants(settings | objects.domains, random_state=generator)
                return [_plain(variant) for _, variant in variants]

            self.planned = config.search.draws(config.seed, config.model, add_domains)
            self.total = len(self.planned)
        self.total = max(self.total, self.recorded)

    def suggest(self, trial_id: str) -> Any:
        done = len(self.numbers)
        if done == len(self.draws):
            drawn = self.inner.suggest(trial_id) if self.inner else self.planned[done]
            if not isinstance(drawn, dict):  # It is waiting for results, or has finished.
                return drawn
            self.draws.append(_plain(drawn))
            self.record.write_json(self.draws)
        self.numbers[trial_id] = done + 1
        say(f"search trial {done + 1}: {describe_settings(self.draws[done])}")
        return {"trial": done + 1} | self.draws[done]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if self.inner and self.numbers[trial_id] > self.recorded:
            self.inner.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if not self.inner:
            return
        number = self.numbers[trial_id]
        if number > self.recorded:
            self.inner.on_trial_complete(trial_id, result, error)
        elif result and not error:
            try:
                self.inner.add_evaluated_point(self.draws[number - 1], result[METRIC])
            except NotImplementedError:
                say(f"Note: {type(self.inner).__name__} cannot be told of trial {number}.")

    def save(self, checkpoint_path: str) -> None:
        """The record is all that a resume needs."""

    def get_state(self) -> dict[str, Any]:
        return {}


def _plain(settings: Settings) -> Settings:
    return {k: x.item() if isinstance(x, np.generic) else x for k, x in settings.items()}


class _InvalidSettings(RaycapError):
    """A domain gave a trial settings that are not valid."""


def _plan_of(
    config: Config, plan: TrainingPlan, work: Location, number: int, drawn: Settings
) -> TrainingPlan:
    try:
        trial = changed(config, drawn, "search.space")
        trial.model.check_data(trial.text, plan.data.word_counts)
    except RaycapError as error:
        raise _InvalidSettings(str(error)) from None
    return replace(plan, args=trial.training, folder=RunFolder(work / str(number)).checkpoints)


def _progress(trial: TrainingPlan) -> dict[str, Any]:
    """From its checkpoints: on a resume, ASHA may stop a trial that had finished before."""
    progress, phases = _UNTRAINED, trial.args.phases
    for phase in phases:
        if (state := trial.checkpoints(phase).load_state()).history:
            progress = _progress_after(state.epoch, phase, state, phases)
    return progress | {"finished": state.finished}


def _progress_after(
    epoch: int, phase: Phase, state: TrainerState, phases: list[Phase]
) -> dict[str, Any]:
    """Earlier phases count whole, so that trials of the same epoch are in the same phase."""
    before = sum(earlier.epochs for earlier in phases[: phases.index(phase)])
    score = max(row[state.metric] for row in state.history[:epoch])
    return {"phase": phase.name, "epoch": before + epoch, "score": score}


def _name(trial: Any) -> str:
    return f"trial-{trial.config['trial']}"


def _trial(config: Settings, plan_of: Callable[[int, Settings], TrainingPlan], pool: Pool) -> None:
    drawn = dict(config)
    number = drawn.pop("trial")
    try:
        plan = plan_of(number, drawn)
        phases = plan.args.phases
        reporter = _Reporter(number, phases, RunFolder(plan.folder.parent).tensorboard)
        with contextlib.closing(reporter.tensorboard), plan.cache.held():
            # The scheduler starts afresh on a resume, so it is told of the earlier epochs again.
            for phase in phases:
                reporter.report(phase, plan.checkpoints(phase).load_state(), 1, fresh=False)
            device = setup_device(pool.gpus > 0, pool.threads)
            loop.train(plan, range(len(phases)), device, read_locally, reporter)
    except (_InvalidSettings, Diverged, EmptyCaption, torch.OutOfMemoryError) as error:
        # The fault of this trial's settings, so the other trials go on.
        failed = {"failure": str(error).partition(". ")[0], "fresh": True}
        tune.report({"trial": number} | _UNTRAINED | failed)


class _Reporter:
    """The loop's callback in a trial: it draws the curves, and reports each epoch to Tune."""

    def __init__(self, number: int, phases: list[Phase], curves: Location) -> None:
        self.number, self.phases, self.tensorboard = number, phases, TensorBoardLogger(curves)
        self.on_step_end = self.tensorboard.on_step_end

    def on_epoch_end(self, phase: Phase, state: TrainerState, speed: dict[str, float]) -> None:
        self.tensorboard.on_epoch_end(phase, state, speed)
        self.report(phase, state, state.epoch, fresh=True)

    def report(self, phase: Phase, state: TrainerState, first: int, fresh: bool) -> None:
        """A phase that ends early fills its other epochs, or the next would be judged in them."""
        last = phase.epochs if state.finished else state.epoch
        for epoch in range(first, last + 1):
            about = {"trial": self.number, "failure": "", "fresh": fresh and epoch == first}
            tune.report(about | _progress_after(epoch, phase, state, self.phases))
