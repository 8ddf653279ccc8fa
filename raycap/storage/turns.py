# MOVED
from raycap.storage.lock import cache_lock, fill_once  # noqa: F401
