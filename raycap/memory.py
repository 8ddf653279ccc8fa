# MOVED
from raycap.machine import release_freed_memory, keep_freed_memory  # noqa: F401
