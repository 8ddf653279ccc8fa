# MOVED
from raycap.data.readers.image_files import LinkGuard  # noqa: F401
