# MOVED
# ruff: noqa
from raycap.storage.location import as_filesystem, location_on  # noqa: F401
