# MOVED
from raycap.cli.tools import export  # noqa: F401
