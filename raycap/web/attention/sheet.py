# MOVED
from raycap.web.attention import column, row  # noqa: F401
