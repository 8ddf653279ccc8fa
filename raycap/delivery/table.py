# MOVED
from raycap.delivery.tables import Table  # noqa: F401
