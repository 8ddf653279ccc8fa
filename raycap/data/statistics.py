# MOVED
from raycap.data.findings import example_parses  # noqa: F401
from raycap.data.findings import find_split_leaks  # noqa: F401
from raycap.data.findings import leak_warning  # noqa: F401
from raycap.data.findings import length_stats  # noqa: F401
from raycap.data.findings import markup_warning  # noqa: F401
