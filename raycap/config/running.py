# MOVED
from raycap.config import ResourceConfig, TrackingConfig  # noqa: F401
