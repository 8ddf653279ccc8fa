# MOVED
# ruff: noqa
from raycap.models.generation.search import NucleusSampler, sample  # noqa: F401
