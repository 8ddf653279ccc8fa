# MOVED
from raycap.text.sentences import ends_badly  # noqa: F401
