# MOVED
from raycap.data.readers.published import coco_rows as joined  # noqa: F401
from raycap.data.readers.published import is_coco as matches  # noqa: F401
from raycap.data.readers.published import read_coco as read  # noqa: F401
