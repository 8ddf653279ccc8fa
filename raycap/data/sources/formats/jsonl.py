# MOVED
from raycap.data.readers.json_tables import is_json_lines as matches  # noqa: F401
from raycap.data.readers.json_tables import read_json_lines as read  # noqa: F401
from raycap.data.readers.json_tables import read_json  # noqa: F401
