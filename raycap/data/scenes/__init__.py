"""Generated sketch scenes with captions and boxes: training data that needs no download."""

from raycap.data.scenes.kinds import KINDS
from raycap.data.scenes.pen import COLOURS
from raycap.data.scenes.writer import write_scenes
from raycap.text.lexicon import plural
