# MOVED
from raycap.metrics.results.tables import EXPECTED  # noqa: F401
from raycap.metrics.results.tables import ResultsOptions  # noqa: F401
from raycap.metrics.results.tables import Row  # noqa: F401
from raycap.metrics.results.tables import Rows  # noqa: F401
from raycap.metrics.results.tables import choose_columns  # noqa: F401
