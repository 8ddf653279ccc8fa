# MOVED
from raycap.data.scenes import CAPTIONS  # noqa: F401
from raycap.data.scenes import IMAGES  # noqa: F401
from raycap.data.scenes import UNFINISHED  # noqa: F401
from raycap.data.scenes import write_scenes  # noqa: F401
