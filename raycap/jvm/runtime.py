# MOVED
from raycap.jvm import (  # noqa: F401
    JavaProcess,
    JavaTimeout,
    class_path,
    require_java,
    run_java,
)
