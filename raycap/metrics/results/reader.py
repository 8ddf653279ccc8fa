# MOVED
from raycap.metrics.results import read_results  # noqa: F401
