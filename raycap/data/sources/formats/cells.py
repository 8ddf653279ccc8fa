# MOVED
from raycap.data.readers.columns import Row  # noqa: F401
from raycap.data.readers.columns import column_key  # noqa: F401
from raycap.data.readers.columns import first_item as first  # noqa: F401
from raycap.data.readers.columns import is_id  # noqa: F401
from raycap.data.readers.columns import is_prose  # noqa: F401
from raycap.data.readers.columns import mostly  # noqa: F401
from raycap.data.readers.columns import names_image  # noqa: F401
from raycap.data.readers.columns import sample_cells  # noqa: F401
from raycap.data.readers.columns import unwrap  # noqa: F401
