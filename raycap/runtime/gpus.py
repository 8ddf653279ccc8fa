"""Whether torch can run on the GPUs that Ray advertises.

Ray also counts Apple's GPU, and cards or drivers that torch's build does not support.
"""

from typing import Any

from raycap.runtime.compat import NODE_LABEL

_SECONDS = 120


def unusable_gpus(nodes: list[dict[str, Any]]) -> str | None:
    """The trouble on the first node that has any."""
    import ray

    # Ray does not hide GPUs from a task that asks for none. Its end frees their memory again.
    check: Any = ray.remote(num_cpus=0, max_calls=1)(_trouble)
    having = [node for node in nodes if node["Resources"].get("GPU")]
    answers = [check.options(label_selector={NODE_LABEL: x["NodeID"]}).remote() for x in having]
    # A node that is lost meanwhile would be waited for without end.
    ready = ray.wait(answers, num_returns=len(answers), timeout=_SECONDS)[0] if answers else []
    for node, answer in zip(having, answers, strict=True):
        if answer in ready and (trouble := ray.get(answer)):
            return f"torch cannot use the GPU of {node['NodeManagerHostname']}: {trouble}"
    return None


def _trouble() -> str | None:
    import torch

    from raycap.models.devices import cuda_trouble

    return next(filter(None, map(cuda_trouble, range(max(torch.cuda.device_count(), 1)))), None)
