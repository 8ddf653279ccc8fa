# MOVED
from raycap.cli.serve import _checked_model  # noqa: F401
