# MOVED
from raycap.models.hub import is_on_hub  # noqa: F401
from raycap.runs.loading import (  # noqa: F401
    LoadedModel,
    find_model,
    is_downloaded,
    is_pretrained,
    load_ensemble,
    load_model,
)
