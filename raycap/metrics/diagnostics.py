# MOVED
# ruff: noqa
from raycap.metrics.coco_eval import MIN_IMAGES, TagFinder, quality_by_confidence, tag_counts  # noqa: F401
