# MOVED
from raycap.data.readers.json_tables import Rows  # noqa: F401
from raycap.data.readers.json_tables import keep_repeats  # noqa: F401
