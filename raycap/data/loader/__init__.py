"""From the cache to training batches: `order` plans tasks, `reading` fills an Arrow table for each,
and `batches` slices those tables. `photos` reads the shards for live phases.
"""

from raycap.data.loader.batches import Batch, Collator, TokenCollator
from raycap.data.loader.order import PARTITIONS, EpochSampler, ReadTask
from raycap.data.loader.photos import PixelLoader, Transform, read_images
from raycap.data.loader.reading import TableReader
