# MOVED
from raycap.data.readers.image_files import ImageFiles  # noqa: F401
