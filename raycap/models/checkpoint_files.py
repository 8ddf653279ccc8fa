# MOVED
from raycap.runs.checkpoints import FORMAT_VERSION, TrainerState, CheckpointFiles  # noqa: F401
