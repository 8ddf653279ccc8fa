# MOVED
from raycap.storage.store import ArrowStore  # noqa: F401
