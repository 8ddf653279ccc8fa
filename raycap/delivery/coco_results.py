# MOVED
from raycap.delivery.tables import CocoResults  # noqa: F401
