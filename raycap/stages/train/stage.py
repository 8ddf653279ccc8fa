"""The stages that train: the search over training settings, and training the model itself.

Both resume from checkpoints, and import Ray Tune or Ray Train only if there is work left.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from raycap.config import Config
from raycap.data.cache import DatasetIndex
from raycap.errors import RaycapError
from raycap.migrations import write_stored
from raycap.models.folder import ModelFolder
from raycap.progress import describe_settings, say
from raycap.runs import RunFolder
from raycap.runs.loading import beats_start, best_phase
from raycap.runtime import parallelism
from raycap.runtime.parallelism import StepCost
from raycap.stages.context import Context
from raycap.stages.prepare.indexing import held_out
from raycap.stages.prepare.stage import adopt_encoder, publish_encoder
from raycap.stages.train.start import validate_start
from raycap.stages.train.tune_objects import TuneObjects
from raycap.storage import Location
from raycap.training import Checkpoints, TrainingPlan

PrepareWith = Callable[[Location], DatasetIndex]  # Caches a fine-tuned encoder's features.
_FLOPS_TO_RUN, _FLOPS_TO_TRAIN = 2, 6  # For each weight, each time that it is applied.


def train(
    context: Context, plan: TrainingPlan, prepare_with: PrepareWith, may_reuse: bool = True
) -> DatasetIndex:
    """Finish training, and export the best model seen. Returns the data as its encoder sees it."""
    run, model, phases = context.run, ModelFolder(context.run.model), plan.args.phases
    if model.description.exists():
        if any(phase.tunes_encoder for phase in phases):
            return prepare_with(adopt_encoder(model.encoder, run.cache))
        return plan.data
    validate_start(context, plan)
    untuned = plan

    def after(number: int) -> TrainingPlan:
        """The plan with the features of the encoder as that phase left it."""
        tuning = [n for n in range(number + 1) if phases[n].tunes_encoder]
        if not tuning:
            return untuned
        encoder = publish_encoder(untuned.encoder_before(tuning[-1] + 1), run.cache)
        return replace(untuned, data=prepare_with(encoder))

    for numbers in plan.rounds():
        plan = after(numbers.start - 1)
        if may_reuse:
            reuse_phases(run, plan, numbers)
        if not plan.checkpoints(phases[numbers[-1]]).load_state().finished:
            run.clear_results()
            _fit(context, plan, numbers)
    states = [plan.checkpoints(phase).load_state() for phase in phases]
    best = best_phase(plan.args, states)
    if start := run.read(run.start):
        start |= {"trained": states[best].best_score, "kept": not beats_start(states[best], start)}
        write_stored(run.start, start)
    if run.keeps_start():
        say("train: no epoch clearly beat the model that the run started from, so that is kept")
        kept, decoding = untuned.starting_model()
        model.save(kept, untuned.data.encoder, run.tuned(decoding))
        return untuned.data
    if best != len(phases) - 1:
        say(f"train: the model is that of phase '{phases[best].name}', which no later one improved")
    plan = after(best)
    model.save(plan.best_model(best), plan.data.encoder, run.tuned(plan.args.decode))
    return plan.data


def _fit(context: Context, plan: TrainingPlan, numbers: range) -> None:
    cluster, images = context.cluster, plan.data.size("train")
    batch_size = plan.args.train.images_per_step(images)
    costs = step_costs(plan, numbers)
    job = cluster.start(), cluster.resources, batch_size, costs
    pool = parallelism.trainers(*job)
    cluster.require_shared(*plan.inputs())
    plan = replace(plan, validation=held_out(plan.data, "val", cluster))
    weights = costs[-1].trained_weights
    say(f"train: {images:,} images in batches of {batch_size:,}, {weights:,} weights, on {pool}")
    if reason := parallelism.describe_choice(*job):
        say(f"Note: {reason}")

    from raycap.stages.train.workers import train_on_workers

    train_on_workers(context, plan, numbers, pool)


def step_costs(plan: TrainingPlan, numbers: range) -> list[StepCost]:
    """Roughly what a step of each of those phases computes and exchanges."""
    data, costs = plan.data, []
    words = data.all_words().total() / data.size("train")
    for number in numbers:
        phase, model = plan.args.phases[number], plan.new_model(number)
        trained = _count(x for x in model.parameters() if x.requires_grad)
        written = words * (1 + phase.samples) if phase.is_self_critical else words
        positions = model.config.positions_an_image(data.shape, written)
        flops = _FLOPS_TO_TRAIN * _count(model.parameters()) * positions
        if phase.features == "live":
            encoder = model.encoder_class.load(data.encoder)
            weights = _count(encoder.parameters())
            # Exact for a ViT with patches of 16 px, and within a fifth for ResNets and GoogLeNet.
            patches = (encoder.config.size / 16) ** 2
            flops += (_FLOPS_TO_TRAIN if phase.tunes_encoder else _FLOPS_TO_RUN) * weights * patches
            trained += weights if phase.tunes_encoder else 0
        costs.append(StepCost(flops, trained, phase.epochs))
    return costs


def _count(weights: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in weights)


def reuse_phases(run: RunFolder, plan: TrainingPlan, numbers: range) -> None:
    """Takes finished phases from sibling runs, so that a baseline need not fine-tune again.

    A run always trains its last phase itself, and any phase that it has begun.
    """
    for number in numbers:
        phase = plan.args.phases[number]
        checkpoints = plan.checkpoints(phase)
        state = checkpoints.load_state()
        if state.finished:
            continue
        if phase == plan.args.phases[-1] or state.total_steps:
            return
        siblings, key = map(RunFolder, run.place.parent.children()), plan.key(number)
        source = next((other for other in siblings if _has_finished(other, phase.name, key)), None)
        if source is None:
            return
        say(f"train {phase.name}: taken from {source.place}, which has the same data and settings")
        (source.tensorboard / phase.name).copy_folder(run.tensorboard / phase.name)
        Checkpoints(source.checkpoints / phase.name).copy_finished(checkpoints.folder)


def _has_finished(run: RunFolder, phase: str, key: str) -> bool:
    try:
        state = Checkpoints(run.checkpoints / phase).load_state()
    except (RaycapError, OSError):  # Another run's trouble is no reason to stop this one.
        return False
    return state.finished and state.key == key


def search(context: Context, config: Config, plan: TrainingPlan, objects: TuneObjects) -> None:
    """Trials compete, and the winner's checkpoints and curves become the run's."""
    run, args = context.run, plan.args
    work = run.search / "work"
    if not run.search_results.exists():
        # Kept at once, so that an interrupted copy goes on with the same winner.
        verdict = work / "verdict.json"
        if not verdict.exists():
            from raycap.stages.train.trials import run_trials

            validate_start(context, plan)
            rows = run_trials(context, config, plan, objects)
            verdict.write_json(_choose_best(rows, args.train.select_by))
        results = verdict.read_json()
        best = results["best"]
        winner = RunFolder(work / str(best["trial"]))
        winner.tensorboard.copy_folder(run.tensorboard)
        for name in (phase.name for phase in args.phases):
            if (winner.checkpoints / name).is_dir():
                (winner.checkpoints / name).copy_folder(run.checkpoints / name, last="state.json")
        write_stored(run.search_results, results)
        say(f"search: trial {best['trial']} wins, with {describe_settings(best['settings'])}")
    work.remove()


def _choose_best(trials: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    succeeded = [row for row in trials if not row["failure"]]
    if not succeeded:
        raise RaycapError(f"search: every trial failed. The first: {trials[0]['failure']}.")
    # Trials that were stopped count only if none finished, and then by how far they came.
    best = max(
        succeeded, key=lambda row: (math.inf if row["finished"] else row["epoch"], row["score"])
    )
    return {"metric": metric, "best": best, "all": trials}
