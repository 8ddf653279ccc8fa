"""What becomes of freed memory under glibc."""

import ctypes
import sys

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
