# MOVED
from raycap.data.readers.locate import locate_images  # noqa: F401
