# MOVED
from raycap.models.generation.constraints import Ranked, enforce, shown  # noqa: F401
