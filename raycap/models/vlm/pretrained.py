# MOVED
from raycap.models.vlm.convert import pretrained_folder  # noqa: F401
