# MOVED
from raycap.machine import process_memory, require_memory, require_disk  # noqa: F401
