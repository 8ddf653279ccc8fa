# MOVED
from raycap.data.readers.published import is_karpathy as matches  # noqa: F401
from raycap.data.readers.published import read_karpathy as read  # noqa: F401
