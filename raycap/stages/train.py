"""Train: the loop under DDP on Ray Train, fed by an ordered Ray Dataset for each worker."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from raycap.data.index import DatasetIndex
from raycap.errors import RaycapError
from raycap.models.devices import claim_device
from raycap.models.folder import ModelFolder
from raycap.progress import say
from raycap.stages.borrow import borrow_phases
from raycap.stages.cluster import Cluster, Pool
from raycap.stages.prepare import adopt_encoder, publish_encoder
from raycap.stages.run_folder import RunFolder
from raycap.stages.streaming import through_tasks
from raycap.stages.train_status import StatusWriter, showing_status
from raycap.storage import Location
from raycap.training import loop
from raycap.training.plan import Training

# With fewer images each, more workers only add to the cost of exchanging gradients.
_IMAGES_PER_WORKER = {"cpu": 2, "gpu": 16}
_MOST_CPU_WORKERS = 4


def train(
    run: RunFolder,
    training: Training,
    cluster: Cluster,
    prepare_with: Callable[[Location], DatasetIndex],
    may_borrow: bool = True,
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
        if may_borrow:
            borrow_phases(run, training, numbers)
        if not training.of_phase(phases[numbers[-1]]).position().finished:
            _fit(run, training, numbers, cluster)
        if phases[numbers[-1]].tunes_encoder:
            encoder = publish_encoder(training.encoder_before(numbers.stop), run.cache)
            training = replace(training, data=prepare_with(encoder))
    _warn_of_a_worse_last_phase(training)
    model.save(training.best_decoder(), training.data.encoder, training.config.decode)
    return training.data


def _warn_of_a_worse_last_phase(training: Training) -> None:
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


def _pool(training: Training, cluster: Cluster) -> Pool:
    resources, capacity = training.config.resources, cluster.start()
    batch = training.config.train.images_per_step(training.data.size("train"))
    if capacity.uses_gpus(resources.gpu):
        most = batch // _IMAGES_PER_WORKER["gpu"]
    else:
        most = min(batch // _IMAGES_PER_WORKER["cpu"], _MOST_CPU_WORKERS)
    return capacity.pool(resources.workers, most, resources.gpu)


def _fit(run: RunFolder, training: Training, numbers: range, cluster: Cluster) -> None:
    decoder = training.new_decoder(training.config.phases[numbers[-1]])
    weights = sum(tensor.numel() for tensor in decoder.parameters())
    del decoder
    pool = _pool(training, cluster)
    if training.start:
        cluster.require_shared(training.start.weights)
    if any(phase.features == "live" for phase in training.config.phases):
        cluster.require_shared(next(iter(training.shards.values())).location)
    say(f"train: {training.data.size('train'):,} images, {weights:,} decoder weights, on {pool}")

    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchConfig

    from raycap.stages.torch_trainer import InterruptibleTrainer, OneMachineConfig

    backend = "nccl" if pool.gpus else "gloo"
    # Ray Train would hand a name that it knows its old state; ours is in the checkpoints.
    attempt = f"{run.place.name}-{uuid.uuid4().hex[:8]}"
    trainer = InterruptibleTrainer(
        partial(_work, run, training, numbers, pool),
        torch_config=(OneMachineConfig if cluster.embedded else TorchConfig)(backend=backend),
        scaling_config=ScalingConfig(
            num_workers=pool.size,
            use_gpu=pool.gpus > 0,
            # CPU workers use more threads than they reserve, so they should not share a node.
            placement_strategy="PACK" if pool.gpus else "SPREAD",
            resources_per_worker={"CPU": pool.cpus} | ({"GPU": pool.gpus} if pool.gpus else {}),
        ),
        run_config=RunConfig(name=attempt, storage_path=str(run.logs / "train")),
    )
    run.failure.remove()
    try:
        with showing_status(run, training):
            trainer.fit()
    except TrainingFailedError as error:
        if run.failure.exists():
            raise RaycapError(run.failure.read_bytes().decode()) from error
        raise RaycapError(
            f"Training failed: {str(error).strip().splitlines()[-1]}\n"
            f"The details are in {cluster.log}. The same command, without --overwrite, resumes."
        ) from error


def _work(run: RunFolder, training: Training, numbers: range, pool: Pool) -> None:
    device = claim_device(pool.gpus > 0, pool.threads)
    monitor = StatusWriter(run)
    feed = partial(through_tasks, concurrency=2 * pool.threads)
    try:
        loop.train(training, numbers, device, feed, monitor)
    except RaycapError as error:
        # Ray Train reports whichever worker fails first, which may be one that lost its peer.
        run.failure.write_bytes(str(error).encode())
        raise
    finally:
        monitor.close()
