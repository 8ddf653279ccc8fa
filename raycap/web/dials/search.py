# MOVED
from raycap.web.dials import (  # noqa: F401
    Range,
    RangeSearch,
    flaws,
)
