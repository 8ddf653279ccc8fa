# MOVED
# ruff: noqa
from raycap.text.parsers import keywords  # noqa: F401
