"""The captions and features that `prepare` caches, and their index."""

from raycap.data.cache.files import CachedSample, ShardFiles
from raycap.data.cache.index import (
    Block,
    DatasetIndex,
    Samples,
    first_images,
    sample_of,
    with_readers,
)
from raycap.data.cache.node import NO_CACHE, NodeCache
