# MOVED
from raycap.data.readers.delimited import read_delimited as read  # noqa: F401
