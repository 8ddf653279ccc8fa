# MOVED
from raycap.cli.compare import _compare as compare  # noqa: F401
