# MOVED
from raycap.metrics.results.tables import text_rows  # noqa: F401
