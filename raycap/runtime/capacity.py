# MOVED
from raycap.runtime.pools import TASK_CPUS, Capacity, Nodes, Pool  # noqa: F401
