# MOVED
from raycap.runs.loading import best_so_far, is_unfinished  # noqa: F401
