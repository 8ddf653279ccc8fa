"""Asking a cluster's nodes what they have: resources, GPUs that work, and disks that they share.

Ray has no call that tells an autoscaler's node types. So they are read from RAYCAP_NODES on the
head, or else from the file that the autoscaler was started with, which Kubernetes does not have.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import yaml

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime import internals
from raycap.runtime.pools import TASK_CPUS, Capacity, Nodes
from raycap.storage import Location

T = TypeVar("T")
_ACCELERATOR = "accelerator_type:"
_SECONDS_TO_ANSWER = 120
_SHARING_HINT = "Use a disk that all nodes mount, or an s3:// URI."


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def on_node(node: dict[str, Any] | None = None) -> dict[str, str]:
    """A label selector for that node, or for the caller's."""
    import ray

    return {"ray.io/node-id": node["NodeID"] if node else ray.get_runtime_context().get_node_id()}


def local_capacity() -> Capacity:
    """What a Ray on this machine would have, without starting one."""
    import torch

    from raycap.models.devices import cuda_trouble

    gpus = 0 if cuda_trouble() else torch.cuda.device_count()
    return Capacity((Nodes(internals.count_cpus(), gpus),))


def cluster_capacity() -> Capacity:
    import ray

    nodes = live_nodes()
    head = next(filter(internals.is_head, nodes), nodes[0])
    port = str(ray.get_runtime_context().gcs_address).rpartition(":")[2]
    if on_node(head) == on_node():
        stated, config, on_kubernetes = _ask_head(port)
    else:
        ask: Any = ray.remote(num_cpus=0, label_selector=on_node(head))(_ask_head)
        stated, config, on_kubernetes = ray.get(ask.remote(port))
    workers = stated_nodes(stated) if stated else configured_nodes(config)
    if workers:
        return Capacity((_nodes(head["Resources"], 1), *workers), grows=True)
    if on_kubernetes and not any("CPU" in node["Resources"] for node in nodes):
        say("Warning: the head has no RAYCAP_NODES, so raycap counts on just one CPU to come.")
        return Capacity((Nodes(1),), grows=True)
    return Capacity(tuple(_nodes(node["Resources"], 1) for node in nodes))


def _ask_head(port: str) -> tuple[str | None, dict[str, Any], bool]:
    on_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ
    return os.environ.get("RAYCAP_NODES"), internals.autoscaler_config(port), on_kubernetes


def stated_nodes(text: str) -> list[Nodes]:
    try:
        return [_nodes(row, row["count"]) for row in yaml.safe_load(text)]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        raise RaycapError(
            f"RAYCAP_NODES: cannot read {text!r}. List the worker groups, as in "
            "[{CPU: 16, count: 8}, {CPU: 8, GPU: 1, count: 4}]."
        ) from None


def configured_nodes(config: dict[str, Any]) -> list[Nodes]:
    """The workers of a `ray up` file. One for machines of your own states no resources."""
    limit, kinds = config.get("max_workers", 2), []
    for name, kind in config.get("available_node_types", {}).items():
        most = kind.get("max_workers", 0 if name == config.get("head_node_type") else limit)
        kinds.append(_nodes(kind.get("resources") or {}, min(most, limit)))
    return [kind for kind in kinds if kind.count and (kind.cpus or kind.gpus)]


def _nodes(resources: dict[str, float], count: int) -> Nodes:
    cpus, gpus, memory = (int(resources.get(name, 0)) for name in ("CPU", "GPU", "memory"))
    types = (x.removeprefix(_ACCELERATOR) for x in resources if x.startswith(_ACCELERATOR))
    return Nodes(cpus, gpus, int(count), memory, next(types, ""))


def unusable_gpus() -> str | None:
    """Why torch cannot run on some GPU. Ray also counts Apple's, and cards that are too old."""
    for host, trouble in ask("GPU", _try_gpus):
        if trouble:
            return f"torch cannot use the GPU of {host}: {trouble}"
    return None


def ask(resource: str, question: Callable[[], T]) -> list[tuple[str, T]]:
    """The host name of each live node that has the resource, and what `question` returns there."""
    import ray

    # Ray does not hide GPUs from a task that asks for none. Its end frees their memory again.
    task: Any = ray.remote(num_cpus=0, max_calls=1)(question)
    nodes = [node for node in live_nodes() if node["Resources"].get(resource)]
    if not nodes:
        return []
    answers = [task.options(label_selector=on_node(node)).remote() for node in nodes]
    # A node that is lost meanwhile would be waited for without end.
    ready, _ = ray.wait(answers, num_returns=len(answers), timeout=_SECONDS_TO_ANSWER)
    pairs = zip(nodes, answers, strict=True)
    return [(node["NodeManagerHostname"], ray.get(x)) for node, x in pairs if x in ready]


def _try_gpus() -> str | None:
    import torch

    from raycap.models.devices import cuda_trouble

    troubles = map(cuda_trouble, range(max(torch.cuda.device_count(), 1)))
    return next(filter(None, troubles), None)


def refuse_job_folder(output: Location) -> None:
    if output.is_local and "/runtime_resources/working_dir_files/" in output.path:
        raise RaycapError(
            f"{output}: is inside the job's own folder, which Ray deletes after the job. "
            f"{_SHARING_HINT}"
        )


def require_shared(places: list[Location]) -> None:
    """Refuses local paths that another node cannot see."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    exists = ray.remote(num_cpus=0)(os.path.exists)
    if not any("CPU" in node["Resources"] for node in live_nodes()):
        # A cluster that scales from zero has nobody to ask yet. This brings a node.
        _get(exists.options(num_cpus=TASK_CPUS).remote("/"))
    others = [node for node in live_nodes() if on_node(node) != on_node()]
    for place in places:
        with _proof_of(place) as proof:
            for node in others:
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                try:
                    sees = _get(exists.options(scheduling_strategy=there).remote(proof.path))
                except ray.exceptions.TaskUnschedulableError:  # The node has just left.
                    continue
                if not sees:
                    cause = f"node {node['NodeManagerAddress']} cannot see this path"
                    raise RaycapError(f"{place}: {cause}. {_SHARING_HINT}")


def _get(result: Any) -> Any:
    """As `ray.get`, which off the main thread could not be interrupted."""
    import ray

    while not ray.wait([result], timeout=0.5)[0]:
        pass
    return ray.get(result)


@contextlib.contextmanager
def _proof_of(place: Location) -> Iterator[Location]:
    """A file that exists elsewhere only if `place` is shared: a folder's name proves nothing."""
    if place.is_file():
        yield place
        return
    probe = place / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    try:
        yield probe
    finally:
        probe.remove()
