# MOVED
from raycap.data.samples import flag_of  # noqa: F401
from raycap.data.samples import is_flag  # noqa: F401
