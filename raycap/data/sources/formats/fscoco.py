# MOVED
from raycap.data.readers.published import find_fscoco as detect  # noqa: F401
from raycap.data.readers.published import read_fscoco as read  # noqa: F401
