# MOVED
from raycap.models.skeleton_key.equations import SkelLSTM  # noqa: F401
