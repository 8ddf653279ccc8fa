# MOVED
from raycap.data.readers.sidecars import read_text_files as read  # noqa: F401
