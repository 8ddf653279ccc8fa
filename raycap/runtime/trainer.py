"""Running a function on Ray Train's workers, which start again when one of them is lost.

Ray Train has no call that stops a run or declines a restart: only Ctrl-C does, whose handler `fit`
takes over for good. So a task calls `fit`, and cancelling that task is its Ctrl-C. The workers'
messages come through a queue of Ray's, which works even if the storage is down or full.
"""

import contextlib
import logging
import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue

from raycap.errors import RaycapError
from raycap.runtime import internals
from raycap.runtime.cluster import Cluster
from raycap.runtime.embedded import is_on_loopback
from raycap.runtime.nodes import on_node
from raycap.runtime.pools import Pool
from raycap.runtime.streaming import start_services_here
from raycap.storage import Location
from raycap.storage.location import as_filesystem

# Taking in a new node costs a restart, and the steps since the last checkpoint.
_SECONDS_BETWEEN_RESIZES = 120.0
_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_TO_STOP = 10
# Workers wait for rank 0 while it saves or the storage is down. NCCL would give up in 10 minutes.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)

OnStatus = Callable[[Any], None]


def run_workers(
    cluster: Cluster, pool: Pool, folder: Location, work: Callable[[OnStatus], None], show: OnStatus
) -> None:
    """Each worker joins the process group, and calls `work` with a function that posts a status.

    `show` is called here with each status. A RaycapError on a worker, such as for a NaN or a
    full disk, would recur: it is raised here at once. `folder` becomes Ray Train's experiment.
    """
    if not cluster.one_node:
        start_services_here()
    here: dict[str, Any] = {"num_cpus": 0, "label_selector": on_node()}
    fit: Any = ray.remote(max_calls=1, max_retries=0, **here)(_fit)
    environment = internals.train_environment(has_dashboard=not cluster.is_own)
    with contextlib.ExitStack() as stack:
        least = min(cluster.resources.min_workers, pool.size)
        stack.enter_context(cluster.needing(pool, least=least))
        rendezvous = None
        if cluster.one_node and is_on_loopback():  # A TCP rendezvous listens on every interface.
            rendezvous = stack.enter_context(tempfile.TemporaryDirectory(prefix="raycap-"))
        messages = Queue(actor_options=here)
        stack.callback(messages.shutdown, force=True)
        # By reference, so that only the workers import the model's code.
        worker = partial(_run_worker, ray.put(work), messages, pool, rendezvous)
        result = fit.remote(worker, _configs(cluster, pool, folder), environment)
        _follow(result, messages, show)
    try:
        ray.get(result)
    except ray.exceptions.RayError as error:
        logging.getLogger("ray").error("%s", error)
        raise RaycapError(
            f"Training failed, after {cluster.resources.restarts} restarts: "
            f"{str(error).strip().splitlines()[-1]}\n"
            f"The details are in {cluster.log}. The same command, without --overwrite, resumes."
        ) from error


def _configs(cluster: Cluster, pool: Pool, folder: Location) -> dict[str, Any]:
    train: Any = ray.train  # Its annotations are those of Ray Train's first version.
    resources = cluster.resources
    is_fixed = cluster.one_node or resources.min_workers >= pool.size
    scaling = train.ScalingConfig(
        num_workers=pool.size if is_fixed else (resources.min_workers, pool.size),
        elastic_resize_monitor_interval_s=_SECONDS_BETWEEN_RESIZES,
        use_gpu=pool.gpus > 0,
        # CPU workers may use more threads than they reserve, so they should not share a node.
        placement_strategy="PACK" if pool.gpus else "SPREAD",
        resources_per_worker={"GPU": pool.gpus} if pool.gpus else {"CPU": pool.cpus},
    )
    run = train.RunConfig(
        name=folder.name,
        storage_path=folder.parent.path,
        storage_filesystem=as_filesystem(folder)[0],
        failure_config=train.FailureConfig(max_failures=resources.restarts),
    )
    return {"scaling_config": scaling, "run_config": run}


def _follow(result: Any, messages: Queue, show: OnStatus) -> None:
    """Waits for `fit` to end, and stops it if anything ends the wait."""
    has_ended = False
    try:
        while not has_ended:
            has_ended = bool(ray.wait([result], timeout=_SECONDS_BETWEEN_POLLS)[0])
            for message in messages.get_nowait_batch(messages.size()):
                if isinstance(message, RaycapError):
                    raise message
                show(message)
    finally:
        if not has_ended:  # On a Ray that outlives this call, the workers would train on.
            ray.cancel(result, recursive=False)
            ray.wait([result], timeout=_SECONDS_TO_STOP)


def _fit(worker: Any, configs: dict[str, Any], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    try:
        TorchTrainer(worker, torch_config=_UnconnectedConfig(), **configs).fit()
    except ray.train.TrainingFailedError as error:  # Its causes may not survive pickling.
        raise RuntimeError(str(error)) from None


class _UnconnectedBackend(Backend):
    """Leaves the process group to `_run_worker`."""

    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs.


class _UnconnectedConfig(TorchConfig):
    backend_cls: Any = _UnconnectedBackend


def _run_worker(work: Any, messages: Queue, pool: Pool, rendezvous_folder: str | None) -> None:
    _join_process_group("nccl" if pool.gpus else "gloo", rendezvous_folder)
    try:
        ray.get(work)(messages.put)
    except RaycapError as error:
        # Ray Train reports whichever worker fails first, which may be one that only lost its peer.
        messages.put(error)
        raise
    dist.destroy_process_group()


def _join_process_group(backend: str, folder: str | None) -> None:
    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    # Gloo would bind the hostname's address, which on Debian and Ubuntu is 127.0.1.1.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    url = f"file://{folder}/{uuid.uuid4().hex}" if folder else _free_tcp_url(address)
    rank, size = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend, broadcast_from_rank_zero(url), _COLLECTIVE_TIMEOUT, size, rank)


def _free_tcp_url(address: str) -> str:
    is_ipv6 = ":" in address
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind((address, 0))
        port = probe.getsockname()[1]
    return f"tcp://[{address}]:{port}" if is_ipv6 else f"tcp://{address}:{port}"
