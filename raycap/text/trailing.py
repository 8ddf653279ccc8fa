# MOVED
from raycap.text.decompose import TRAILING_WORDS as WORDS  # noqa: F401
from raycap.text.decompose import with_trailing_attributes
