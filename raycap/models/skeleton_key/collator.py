# MOVED
from raycap.models.skeleton_key.vocabulary import Targets, WordCollator  # noqa: F401
