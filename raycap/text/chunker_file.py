# MOVED
from raycap.text.chunker import (  # noqa: F401
    SHIPPED_MODEL,
    ChunkerModel,
    read_model,
    write_model,
)
