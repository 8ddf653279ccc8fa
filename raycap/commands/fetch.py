# MOVED
from raycap.cli.tools import fetch_one as fetch  # noqa: F401
