# MOVED
from raycap.stages.context import StageProfiler  # noqa: F401
