# MOVED
from raycap.data.readers.table import describes_own_folder as is_metadata  # noqa: F401
from raycap.data.readers.table import merge_tables  # noqa: F401
