# MOVED
from raycap.data.readers.streaming import stream_samples  # noqa: F401
from raycap.data.readers.streaming import whole_shards  # noqa: F401
