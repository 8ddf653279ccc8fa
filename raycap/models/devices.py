"""Where models run, and at which precision."""

import functools

import numpy as np
import torch
from torch import Tensor

from raycap.errors import RaycapError, first_line


@functools.cache
def cuda_trouble(index: int = 0) -> str | None:
    """Why torch cannot compute on that GPU. Only a kernel shows that its build supports a card."""
    if not torch.cuda.is_available():
        return "it finds no CUDA device that it supports"
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        cause = first_line(error).rstrip(".")
        is_temporary = "out of memory" in cause or "busy" in cause
        return None if is_temporary else cause
    return None


def best_device() -> torch.device:
    return torch.device("cpu" if cuda_trouble() else "cuda")


def runs_on_bf16_cpu() -> bool:
    """Whether there is no GPU, and the CPU has bf16 instructions. Emulated, bf16 is slow."""
    return not torch.cuda.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU that computes in bf16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device, on_cpu: bool = False) -> torch.autocast:
    """bf16 on GPUs that have it. On CPUs, casting weights costs a decoder more than it saves."""
    enabled = has_bf16(device) or (on_cpu and runs_on_bf16_cpu())
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the host need not wait for the work that a GPU has queued."""
    if isinstance(array, Tensor):
        return array.to(device)
    if device.type != "cuda":
        return torch.tensor(array, device=device)
    return torch.tensor(array).pin_memory().to(device, non_blocking=True)


def setup_device(gpu: bool, threads: int) -> torch.device:
    """The device of a worker process, which also takes its share of the CPU's threads."""
    torch.set_num_threads(threads)
    if not gpu:
        return torch.device("cpu")
    index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    if trouble := cuda_trouble(index):
        raise RaycapError(
            f"torch cannot use the GPU that Ray gave a worker: {trouble}. Install a torch that "
            "supports it, or set resources.gpu=false."
        )
    return torch.device("cuda", index)
