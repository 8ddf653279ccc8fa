# MOVED
from raycap.data.readers.published import is_stanford as matches  # noqa: F401
from raycap.data.readers.published import read_stanford as read  # noqa: F401
