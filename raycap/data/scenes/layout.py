# MOVED
from raycap.data.scenes import Group  # noqa: F401
