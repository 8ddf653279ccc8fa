# MOVED
# ruff: noqa
from raycap.models.generation.search import beam_search  # noqa: F401
