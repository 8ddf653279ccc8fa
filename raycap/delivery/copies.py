# MOVED
from raycap.delivery.per_image import Copies  # noqa: F401
