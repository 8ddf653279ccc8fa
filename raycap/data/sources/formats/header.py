# MOVED
from raycap.data.readers.delimited import Header  # noqa: F401
from raycap.data.readers.delimited import find_header  # noqa: F401
from raycap.data.readers.delimited import has_header  # noqa: F401
