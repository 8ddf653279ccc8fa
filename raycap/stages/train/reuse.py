# MOVED
from raycap.stages.train.stage import reuse_phases  # noqa: F401
