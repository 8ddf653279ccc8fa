# MOVED
from raycap.stages.prepare.ingest import DATASET_NAME as NAME  # noqa: F401
