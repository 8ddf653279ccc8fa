# MOVED
from raycap.data.readers.sidecars import pair_apart  # noqa: F401
from raycap.data.readers.sidecars import pair_up  # noqa: F401
from raycap.data.readers.sidecars import without_masks  # noqa: F401
