# MOVED
from raycap.data.readers import read_drafts  # noqa: F401
