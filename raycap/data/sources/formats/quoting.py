# MOVED
from raycap.data.readers.delimited import Line  # noqa: F401
from raycap.data.readers.delimited import StrayQuoteDetector  # noqa: F401
from raycap.data.readers.delimited import read_rows  # noqa: F401
from raycap.data.readers.delimited import split_line  # noqa: F401
