# MOVED
from raycap.data.readers import open_captions  # noqa: F401
from raycap.data.readers import open_source  # noqa: F401
