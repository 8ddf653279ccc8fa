# MOVED
from raycap.stages.report import (  # noqa: F401
    write_model_card,
    write_report,
)
