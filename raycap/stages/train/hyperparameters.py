# MOVED
from raycap.stages.train.stage import search  # noqa: F401
