# MOVED
from raycap.data.shards.members import describe, find_unused_text, unused_warning  # noqa: F401
