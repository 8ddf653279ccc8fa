# MOVED
from raycap.config.model import Dial, Capabilities  # noqa: F401
