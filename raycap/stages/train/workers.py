"""The workers of Ray Train. They start again from the last checkpoint when one is lost."""

import tempfile
from functools import partial

import torch
from ray.train import FailureConfig, RunConfig, TrainingFailedError
from ray.train.torch import TorchConfig
from ray.train.v2.api.config import ScalingConfig

from raycap.config import ResourceConfig
from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.runs.folder import RunFolder
from raycap.runtime.capacity import Pool
from raycap.runtime.cluster import Cluster
from raycap.runtime.embedded import environment
from raycap.runtime.status_store import StatusStore
from raycap.runtime.streaming import start_services_here, through_tasks
from raycap.runtime.torch_trainer import OneMachineConfig, Trainer
from raycap.stages.train.status import StatusWriter
from raycap.training import distributed, loop
from raycap.training.plan import TrainingPlan

# Taking in a new node costs a restart, and the steps since the last checkpoint.
_SECONDS_BETWEEN_RESIZES = 120.0


def run_workers(
    run: RunFolder,
    training: TrainingPlan,
    numbers: range,
    pool: Pool,
    status_store: StatusStore,
    cluster: Cluster,
) -> None:
    resources, backend = training.config.resources, "nccl" if pool.gpus else "gloo"
    if not cluster.one_node:
        start_services_here()
    # Lists the run in Ray's dashboard, at the cost of one more actor.
    listed = {} if cluster.is_own else {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}
    # Ray Train's own storage gets nothing of worth: the checkpoints are ours.
    with tempfile.TemporaryDirectory(prefix="raycap-train-") as scratch, environment(listed):
        trainer = Trainer(
            status_store,
            partial(_work, run, training, numbers, pool, status_store),
            torch_config=(OneMachineConfig if cluster.embedded else TorchConfig)(backend=backend),
            scaling_config=_scaling(pool, resources, cluster),
            run_config=RunConfig(
                name=run.place.name,
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=resources.restarts),
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            if cause := status_store.read("failure"):
                raise RaycapError(cause) from error
            raise RaycapError(
                f"Training failed, after {resources.restarts} restarts: "
                f"{str(error).strip().splitlines()[-1]}\n"
                f"The details are in {cluster.log}. The same command, without --overwrite, resumes."
            ) from error


def _scaling(pool: Pool, resources: ResourceConfig, cluster: Cluster) -> ScalingConfig:
    fixed = cluster.one_node or resources.min_workers >= pool.size
    return ScalingConfig(
        num_workers=pool.size if fixed else (resources.min_workers, pool.size),
        elastic_resize_monitor_interval_s=_SECONDS_BETWEEN_RESIZES,
        use_gpu=pool.gpus > 0,
        # CPU workers may use more threads than they reserve, so they should not share a node.
        placement_strategy="PACK" if pool.gpus else "SPREAD",
        resources_per_worker={"GPU": pool.gpus} if pool.gpus else {"CPU": pool.cpus},
    )


def ray_feed(threads: int) -> loop.Feed:
    # Spread out, the feed would keep nodes up that training does not need.
    name = f"train-{distributed.rank()}"
    return partial(through_tasks, concurrency=2 * threads, name=name, nearby=True)


def _work(
    run: RunFolder, training: TrainingPlan, numbers: range, pool: Pool, status_store: StatusStore
) -> None:
    device = setup_device(pool.gpus > 0, pool.threads)
    monitor = StatusWriter(run, status_store)
    # Ray Train reports whichever worker fails first, which may be one that only lost its peer.
    try:
        loop.train(training, numbers, device, ray_feed(pool.threads), monitor)
        monitor.close()
    except RaycapError as error:
        status_store.post("failure", str(error))
        raise
    except torch.OutOfMemoryError:
        mend = "Add workers, or lower train.batch_size under a new --name."
        status_store.post("failure", f"Training ran out of GPU memory. {mend}")
        raise
