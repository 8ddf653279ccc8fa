# MOVED
from raycap.data.readers.published import is_flickr as matches  # noqa: F401
from raycap.data.readers.published import read_flickr as read  # noqa: F401
