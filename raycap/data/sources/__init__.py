# MOVED
from raycap.data.readers import open_captions, open_source  # noqa: F401
from raycap.data.readers.table import CaptionTable  # noqa: F401
