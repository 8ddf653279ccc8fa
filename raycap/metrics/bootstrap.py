# MOVED
from raycap.metrics.coco_eval import (  # noqa: F401
    RESAMPLES,
    Counts,
    bootstrap_scores,
    confidence_interval,
    mean_counts,
    scores_of,
)
