# MOVED
from raycap.metrics.diagnostics import TagFinder, tag_counts  # noqa: F401
