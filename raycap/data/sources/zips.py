# MOVED
from raycap.data.readers.image_files import ZippedImage  # noqa: F401
from raycap.data.readers.image_files import is_zip  # noqa: F401
