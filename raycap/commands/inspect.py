# MOVED
from raycap.cli.inspect import inspect_dataset as inspect  # noqa: F401
