"""The workers of Ray Train. They start again from the last checkpoint when one is lost."""

from functools import partial

import torch
from ray.train import FailureConfig, Result, RunConfig, TrainingFailedError
from ray.train.v2.api.config import ScalingConfig

from raycap.errors import RaycapError
from raycap.models.devices import setup_device
from raycap.runs import RunFolder
from raycap.runtime import Cluster, Pool, StatusStore, pools
from raycap.runtime.compat import file_rendezvous_config, fit_torch_trainer, prepared_torch_config
from raycap.runtime.embedded import environment
from raycap.runtime.nodes import bind_gloo_to_node_address
from raycap.runtime.streaming import start_services_here, through_tasks
from raycap.stages.context import Context
from raycap.stages.train.status import StatusWriter
from raycap.storage.filesystem import as_filesystem
from raycap.training import TrainingPlan, distributed, loop

# Taking in a new node costs a restart, and the steps since the last checkpoint.
_SECONDS_BETWEEN_RESIZES = 120.0


def run_workers(
    context: Context, plan: TrainingPlan, numbers: range, pool: Pool, store: StatusStore
) -> None:
    run, cluster = context.run, context.cluster
    resources, backend = cluster.resources, "nccl" if pool.gpus else "gloo"
    if cluster.embedded:
        torch_config = file_rendezvous_config(backend)
    else:
        torch_config = prepared_torch_config(backend, bind_gloo_to_node_address)
    if not cluster.one_node:
        start_services_here()
    # Lists the run in Ray's dashboard, at the cost of one more actor.
    listed = {} if cluster.is_own else {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}
    with environment(listed), cluster.interrupter.waking_by(partial(store.post, "stop", True)):
        try:
            fit_torch_trainer(
                partial(_work, run, plan, numbers, pool, store),
                # A failure that a worker has explained, such as a NaN or a full disk, would recur.
                is_fatal=partial(store.read, "failure"),
                is_stopped=partial(store.read, "stop"),
                torch_config=torch_config,
                scaling_config=_scaling(pool, cluster),
                run_config=_run_config(run, resources.restarts),
            )
        except TrainingFailedError as error:
            if cause := store.read("failure"):
                raise RaycapError(cause) from error
            raise RaycapError(
                f"Training failed, after {resources.restarts} restarts: "
                f"{str(error).strip().splitlines()[-1]}\n"
                f"The details are in {cluster.log}. The same command, without --overwrite, resumes."
            ) from error


def _run_config(run: RunFolder, restarts: int) -> RunConfig:
    """The run's folder is Ray Train's experiment, so that `Result.from_path` opens it."""
    files, path = as_filesystem(run.place)
    if run.train_results.exists():
        try:
            Result.from_path(path, files)
        except Exception:  # Cut short, or of deleted checkpoints. Ray Train would refuse to start.
            run.train_results.remove()
    return RunConfig(
        name=run.place.name,
        storage_path=run.place.parent.path,
        storage_filesystem=files,
        failure_config=FailureConfig(max_failures=restarts),
    )


def _scaling(pool: Pool, cluster: Cluster) -> ScalingConfig:
    resources = cluster.resources
    fixed = cluster.one_node or resources.min_workers >= pool.size
    return ScalingConfig(
        num_workers=pool.size if fixed else (resources.min_workers, pool.size),
        elastic_resize_monitor_interval_s=_SECONDS_BETWEEN_RESIZES,
        use_gpu=pool.gpus > 0,
        # CPU workers may use more threads than they reserve, so they should not share a node.
        placement_strategy="PACK" if pool.gpus else "SPREAD",
        resources_per_worker={"GPU": pool.gpus} if pool.gpus else {"CPU": pool.cpus},
    )


def ray_feed(readers: int) -> loop.Feed:
    # Spread out, the feed would keep nodes up that training does not need.
    name = f"train-{distributed.get_rank()}"
    return partial(through_tasks, concurrency=readers, name=name, nearby=True)


def _work(
    run: RunFolder, plan: TrainingPlan, numbers: range, pool: Pool, store: StatusStore
) -> None:
    device = setup_device(pool.gpus > 0, pool.threads)
    callback = StatusWriter(run, store)
    # Ray Train reports whichever worker fails first, which may be one that only lost its peer.
    try:
        loop.train(plan, numbers, device, ray_feed(pools.readers(pool)), callback)
        callback.close()
    except RaycapError as error:
        store.post("failure", str(error))
        raise
    except torch.OutOfMemoryError:
        hint = "Add workers, or lower train.batch_size under a new --name."
        store.post("failure", f"Training ran out of GPU memory. {hint}")
        raise
