# MOVED
from raycap.progress import warn_of_ignored as warn_of  # noqa: F401
