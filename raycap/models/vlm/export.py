# MOVED
from raycap.models.vlm.convert import export_merged  # noqa: F401
