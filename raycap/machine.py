"""This machine's memory and disk: refusing what cannot fit, and glibc's heap."""

import contextlib
import ctypes
import shutil
import sys
from pathlib import Path

import psutil

from raycap.errors import RaycapError
from raycap.storage import Location

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TORCH_BYTES = 700_000_000
_ACTIVATIONS = 0.25  # As a share of the weights.


def process_memory(weight_bytes: int) -> int:
    """About what a process needs that runs such a model on a CPU."""
    return _TORCH_BYTES + int((1 + _ACTIVATIONS) * weight_bytes)


def total_memory() -> int:
    """The bytes of this machine, or of the container that this runs in."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # Without a limit, it says "max".
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def free_disk(place: Location) -> int:
    """The free bytes of the local disk that has, or would have, this place."""
    path = Path(place.path)
    return shutil.disk_usage(next(x for x in (path, *path.parents) if x.exists())).free


def require_memory(name: str, weight_bytes: int) -> None:
    free = min(psutil.virtual_memory().available, total_memory())
    if weight_bytes > free:
        raise RaycapError(
            f"{name}: its weights need {_gigabytes(weight_bytes)} of memory, and this machine has "
            f"{_gigabytes(free)} free. Choose a smaller model, or a larger machine."
        )


def require_disk(place: Location, size: int, what: str, otherwise: str) -> None:
    if not place.is_local:
        return
    free = free_disk(place)
    if size > free:
        raise RaycapError(
            f"{place}: {what} needs {_gigabytes(size)} of disk, and {_gigabytes(free)} are free. "
            f"Make room. {otherwise}"
        )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


# mallopt's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_KEEPING = {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}


def release_freed_memory() -> None:
    """glibc keeps what a large model has freed, which is hundreds of megabytes in each process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_freed_memory() -> None:
    """glibc would return each layer's activations, and page faults take 7% of an encoder's time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, size in _KEEPING.items():
            mallopt(option, size)
