# MOVED
from raycap.delivery.tables import FORMATS  # noqa: F401
