# MOVED
from raycap.metrics.ngrams import RougeIndex  # noqa: F401
