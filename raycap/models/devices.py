"""Where models run, and at which precision."""

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def autocast(device: torch.device) -> torch.autocast:
    """bf16 on GPUs that have it. On CPUs it is slower than fp32."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


def claim_device(gpu: bool, threads: int) -> torch.device:
    """The device of a worker process, which also takes its share of the CPU's threads."""
    torch.set_num_threads(threads)
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
