# MOVED
from raycap.metrics.diagnostics import MIN_IMAGES, quality_by_confidence  # noqa: F401
