# MOVED
from raycap.data.readers.sidecars import read_photo_metadata as read  # noqa: F401
