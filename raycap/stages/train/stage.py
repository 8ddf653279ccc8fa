"""Train: the loop under DDP on Ray Train, fed by an ordered Ray Dataset for each worker."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from raycap.data.cache.index import DatasetIndex
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.runs.folder import RunFolder
from raycap.runtime import pools
from raycap.runtime.cluster import Cluster
from raycap.runtime.status_store import StatusStore
from raycap.stages.prepare.held_out import held_out
from raycap.stages.prepare.stage import adopt_encoder, publish_encoder
from raycap.stages.tracking import Tracker
from raycap.stages.train.reuse import reuse_phases
from raycap.stages.train.status import showing_status
from raycap.storage import Location
from raycap.training.plan import TrainingPlan


def train(
    run: RunFolder,
    plan: TrainingPlan,
    cluster: Cluster,
    tracker: Tracker,
    prepare_with: Callable[[Location], DatasetIndex],
    may_reuse: bool = True,
) -> DatasetIndex:
    """Finish training, and export the best checkpoint to `model/`.

    `prepare_with` caches the features of a fine-tuned encoder. Returns the data as the model's
    own encoder sees it.
    """
    model, phases = ModelFolder(run.model), plan.args.phases
    if model.description.exists():
        tuned = any(phase.tunes_encoder for phase in phases)
        return prepare_with(adopt_encoder(model.encoder, run.cache)) if tuned else plan.data
    for numbers in plan.rounds():
        if may_reuse:
            reuse_phases(run, plan, numbers)
        if not plan.checkpoints(phases[numbers[-1]]).load_state().finished:
            _fit(run, plan, numbers, cluster, tracker)
        if phases[numbers[-1]].tunes_encoder:
            encoder = publish_encoder(plan.encoder_before(numbers.stop), run.cache)
            plan = replace(plan, data=prepare_with(encoder))
    _warn_of_a_worse_last_phase(plan)
    model.save(plan.best_model(), plan.data.encoder, plan.args.decode)
    return plan.data


def _warn_of_a_worse_last_phase(plan: TrainingPlan) -> None:
    metric, phases = plan.args.train.select_by, plan.args.phases
    best = {
        phase.name: max(row[metric] for row in plan.checkpoints(phase).load_state().history)
        for number, phase in enumerate(phases, 1)
        if not (phase.is_scaffold or plan.args.model.partial_scores(phases[:number]))
    }
    last = phases[-1].name
    if last in best and best[last] < best[winner := max(best, key=best.__getitem__)]:
        say(
            f"Warning: the model is that of the last phase, '{last}', with validation {metric} "
            f"{best[last]:.3f}. Phase '{winner}' reached {best[winner]:.3f}."
        )


def _fit(
    run: RunFolder, plan: TrainingPlan, numbers: range, cluster: Cluster, tracker: Tracker
) -> None:
    weights = sum(x.numel() for x in plan.new_model(numbers[-1]).parameters())
    images = plan.data.size("train")
    pool = pools.trainers(
        cluster.start(), cluster.resources, plan.args.train.images_per_step(images)
    )
    cluster.require_shared(*plan.inputs())
    plan = replace(plan, validation=held_out(plan.data, "val", cluster))
    say(f"train: {images:,} images, {weights:,} decoder weights, on {pool}")

    from raycap.stages.train.workers import run_workers

    least = min(cluster.resources.min_workers, pool.size)
    with (
        contextlib.closing(StatusStore()) as store,
        tracker.epoch_log() as log,
        cluster.needing(pool, least=least),
        showing_status(plan, store, pool.size, log),
    ):
        run_workers(run, plan, numbers, pool, store, cluster)
