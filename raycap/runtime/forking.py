# MOVED
from raycap.runtime.internals.fork_server import modules_of_workers  # noqa: F401
