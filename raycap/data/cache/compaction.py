# MOVED
from raycap.data.cache.index import Compaction, plan_compaction  # noqa: F401
