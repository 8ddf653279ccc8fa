# MOVED
from raycap.text.style import DecisionList, Example  # noqa: F401
