# MOVED
# ruff: noqa
from raycap.web.attention import fitted, picture, spotlight  # noqa: F401
