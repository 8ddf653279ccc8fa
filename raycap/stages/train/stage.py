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
from raycap.stages.tracking import epoch_log
from raycap.stages.train.reuse import reuse_phases
from raycap.stages.train.status import showing_status
from raycap.storage import Location
from raycap.training.plan import TrainingPlan


def train(
    run: RunFolder,
    training: TrainingPlan,
    cluster: Cluster,
    prepare_with: Callable[[Location], DatasetIndex],
    may_reuse: bool = True,
) -> DatasetIndex:
    """Finish training, and export the best checkpoint to `model/`.

    `prepare_with` caches the features of a fine-tuned encoder. Returns the data as the model's
    own encoder sees it.
    """
    model, phases = ModelFolder(run.model), training.config.phases
    if model.description.exists():
        tuned = any(phase.tunes_encoder for phase in phases)
        return prepare_with(adopt_encoder(model.encoder, run.cache)) if tuned else training.data
    for numbers in training.rounds():
        if may_reuse:
            reuse_phases(run, training, numbers)
        if not training.of_phase(phases[numbers[-1]]).position().finished:
            _fit(run, training, numbers, cluster)
        if phases[numbers[-1]].tunes_encoder:
            encoder = publish_encoder(training.encoder_before(numbers.stop), run.cache)
            training = replace(training, data=prepare_with(encoder))
    _warn_of_a_worse_last_phase(training)
    model.save(training.best_decoder(), training.data.encoder, training.config.decode)
    return training.data


def _warn_of_a_worse_last_phase(training: TrainingPlan) -> None:
    metric = training.config.train.select_by
    best = {
        phase.name: max(row[metric] for row in training.of_phase(phase).position().history)
        for phase in training.config.phases
        if "attributes" in phase.trains
    }
    last = training.config.phases[-1].name
    if last in best and best[last] < best[winner := max(best, key=best.__getitem__)]:
        say(
            f"Warning: the model is that of the last phase, '{last}', with validation {metric} "
            f"{best[last]:.3f}. Phase '{winner}' reached {best[winner]:.3f}."
        )


def _fit(run: RunFolder, training: TrainingPlan, numbers: range, cluster: Cluster) -> None:
    decoder = training.new_decoder(training.config.phases[numbers[-1]])
    weights = sum(tensor.numel() for tensor in decoder.parameters())
    del decoder
    images = training.data.size("train")
    pool = pools.trainers(cluster.start(), training.config, images)
    cluster.require_shared(*training.inputs())
    training = replace(training, validation=held_out(training.data, "val", cluster))
    say(f"train: {images:,} images, {weights:,} decoder weights, on {pool}")

    from raycap.stages.train.workers import run_workers

    least = min(training.config.resources.min_workers, pool.size)
    with (
        contextlib.closing(StatusStore()) as status_store,
        epoch_log(run, training.config) as log,
        cluster.needing(pool, least=least),
        showing_status(training, status_store, pool.size, log),
    ):
        run_workers(run, training, numbers, pool, status_store, cluster)
