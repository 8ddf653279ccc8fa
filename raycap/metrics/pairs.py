# MOVED
from raycap.metrics.scorer import PairIndex  # noqa: F401
