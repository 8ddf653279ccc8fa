# MOVED
from raycap.data.images import UprightImage  # noqa: F401
