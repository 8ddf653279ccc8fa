# MOVED
from raycap.delivery.output import check_writable  # noqa: F401
from raycap.delivery.output import common_folder  # noqa: F401
from raycap.data.listing import is_below  # noqa: F401
from raycap.delivery.output import real_name  # noqa: F401
from raycap.delivery.output import resolved  # noqa: F401
from raycap.delivery.output import with_parents  # noqa: F401
