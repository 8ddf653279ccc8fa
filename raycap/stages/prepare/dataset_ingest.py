# MOVED
from raycap.stages.prepare.ingest import DATASET_NAME as NAME  # noqa: F401
from raycap.stages.prepare.ingest import ingest_dataset  # noqa: F401
