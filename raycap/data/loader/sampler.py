# MOVED
from raycap.data.loader import PARTITIONS, EpochSampler, ReadTask  # noqa: F401
