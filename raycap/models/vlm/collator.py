# MOVED
from raycap.models.vlm.inputs import collate  # noqa: F401
