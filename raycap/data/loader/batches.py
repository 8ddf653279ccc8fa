# MOVED
from raycap.data.loader import Batch, Collator, read_batches  # noqa: F401
