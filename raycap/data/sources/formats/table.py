# MOVED
from raycap.data.readers.table import CaptionTable  # noqa: F401
from raycap.data.readers.table import MatchLevel  # noqa: F401
from raycap.data.readers.table import NotCaptions  # noqa: F401
from raycap.data.readers.table import T  # noqa: F401
from raycap.data.readers.table import UnclearColumns  # noqa: F401
from raycap.data.readers.table import list_once  # noqa: F401
from raycap.data.readers.table import numbered_lines  # noqa: F401
