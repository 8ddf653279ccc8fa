# MOVED
from raycap.web.attention import PAPER, label  # noqa: F401
from raycap.web.attention import caption_block as caption  # noqa: F401
