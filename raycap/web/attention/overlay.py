# MOVED
from raycap.web.overlay import fitted, picture, spotlight  # noqa: F401
