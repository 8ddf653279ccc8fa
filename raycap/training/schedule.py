# MOVED
from raycap.training.optimization import LRSchedule  # noqa: F401
