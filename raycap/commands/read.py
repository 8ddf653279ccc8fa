# MOVED
from raycap.ray_dataset import read_dataset  # noqa: F401
