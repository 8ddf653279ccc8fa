# MOVED
from raycap.metrics.results.tables import is_json  # noqa: F401
from raycap.metrics.results.tables import json_rows  # noqa: F401
