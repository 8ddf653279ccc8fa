# MOVED
from raycap.delivery.per_image import Sidecars  # noqa: F401
