# MOVED
from raycap.data.readers.delimited import DELIVERED_COLUMNS as COLUMNS  # noqa: F401
from raycap.data.readers.delimited import escape_formula as guard  # noqa: F401
from raycap.data.readers.delimited import has_escaped_formulas as is_guarded  # noqa: F401
from raycap.data.readers.delimited import unescape_formula as unguard  # noqa: F401
