# MOVED
from raycap.data.readers.discovery import read_captions  # noqa: F401
