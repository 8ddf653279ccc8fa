# MOVED
from raycap.data.loader import PixelLoader, Transform, read_images  # noqa: F401
