"""What a cluster has, or can grow to.

Ray has no call that tells an autoscaler's node types. So they are read from the file that its
autoscaler was started with, or on Kubernetes, which has none, from RAYCAP_NODES on the head.
"""

import os
from pathlib import Path
from typing import Any

import psutil
import yaml

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime.capacity import Capacity, Nodes
from raycap.runtime.compat import HEAD_RESOURCE, count_cpus


def local_capacity() -> Capacity:
    """As Ray would find it, without starting Ray."""
    import torch

    from raycap.models.devices import cuda_trouble

    return Capacity((Nodes(count_cpus(), 0 if cuda_trouble() else torch.cuda.device_count()),))


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def bind_gloo_to_node_address() -> None:
    """Gloo would bind the hostname's address, which on Debian and Ubuntu is 127.0.1.1."""
    import ray

    address = ray.util.get_node_ip_address()
    for interface, own in psutil.net_if_addrs().items():
        if any(one.address == address for one in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def cluster_capacity() -> Capacity:
    import ray

    nodes, context = live_nodes(), ray.get_runtime_context()
    head = next(node for node in nodes if HEAD_RESOURCE in node["Resources"])
    port = str(context.gcs_address).rpartition(":")[2]
    if head["NodeID"] == context.get_node_id():
        stated, config, on_kubernetes = _ask_head(port)
    else:
        there: Any = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_ask_head)
        stated, config, on_kubernetes = ray.get(there.remote(port))
    if workers := stated_nodes(stated) if stated else configured_nodes(config):
        return Capacity((_nodes(head["Resources"], 1), *workers), grows=True)
    if on_kubernetes and not any("CPU" in node["Resources"] for node in nodes):
        say("Warning: the head has no RAYCAP_NODES, so raycap counts on just one CPU to come.")
        return Capacity((Nodes(1),), grows=True)
    return Capacity(tuple(_nodes(node["Resources"], 1) for node in nodes))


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
    return Nodes(cpus, gpus, int(count), memory)


def _ask_head(port: str) -> tuple[str | None, dict[str, Any], bool]:
    config = {}
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        flags = dict(word.partition("=")[::2] for word in words)
        # Another Ray on this machine has another port.
        if flags.get("--gcs-address", "").endswith(f":{port}") and "--autoscaling-config" in flags:
            file = Path(flags["--autoscaling-config"]).expanduser()
            config = yaml.safe_load((Path(process.cwd()) / file).read_bytes())
    return os.environ.get("RAYCAP_NODES"), config, "KUBERNETES_SERVICE_HOST" in os.environ
