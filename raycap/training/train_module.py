# MOVED
from raycap.training.checkpoints import TrainModule  # noqa: F401
