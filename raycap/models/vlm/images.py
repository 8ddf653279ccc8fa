# MOVED
from raycap.models.vlm.inputs import fit  # noqa: F401
