# MOVED
from raycap.jvm import BUNDLES, fetch_jars, jars_folder, require_jars  # noqa: F401
