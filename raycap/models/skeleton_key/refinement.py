# MOVED
from raycap.models.skeleton_key.model import _MapCache as RefinementCache  # noqa: F401
