# MOVED
from raycap.data.readers.discovery import MAX_TEXT_FILE_BYTES  # noqa: F401
from raycap.data.readers.discovery import QUICK_ROWS  # noqa: F401
from raycap.data.readers.discovery import read_file  # noqa: F401
