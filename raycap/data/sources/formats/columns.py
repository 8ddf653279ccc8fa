# MOVED
from raycap.data.readers.columns import CAPTION_COLUMNS  # noqa: F401
from raycap.data.readers.columns import Columns  # noqa: F401
from raycap.data.readers.columns import IMAGE_COLUMNS  # noqa: F401
from raycap.data.readers.columns import PARAGRAPH_COLUMNS  # noqa: F401
from raycap.data.readers.columns import SAMPLE_ROWS  # noqa: F401
from raycap.data.readers.columns import choose_columns  # noqa: F401
from raycap.data.readers.columns import is_image_heading  # noqa: F401
from raycap.data.readers.columns import match_header  # noqa: F401
