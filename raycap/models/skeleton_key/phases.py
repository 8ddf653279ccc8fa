# MOVED
from raycap.models.skeleton_key.config import trains_attributes_alone  # noqa: F401
