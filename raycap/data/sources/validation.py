# MOVED
from raycap.data.readers.streaming import check_images  # noqa: F401
from raycap.data.readers.streaming import image_digest  # noqa: F401
from raycap.data.readers.streaming import split_records  # noqa: F401
from raycap.data.readers.streaming import with_embedded  # noqa: F401
