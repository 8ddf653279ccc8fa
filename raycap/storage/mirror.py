# MOVED
from raycap.storage.lock import cached_folder, local_copy  # noqa: F401
