# MOVED
from raycap.data.readers.rows import InlineImage  # noqa: F401
from raycap.data.readers.rows import RowReader  # noqa: F401
