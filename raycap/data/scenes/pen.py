# MOVED
from raycap.data.scenes.strokes import Box  # noqa: F401
from raycap.data.scenes.strokes import COLOURS  # noqa: F401
from raycap.data.scenes.strokes import SIDE  # noqa: F401
from raycap.data.scenes.strokes import draw  # noqa: F401
