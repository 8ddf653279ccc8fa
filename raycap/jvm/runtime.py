# MOVED
from raycap.jvm import JavaProcess, JavaTimeout, class_path, require_java, run_java  # noqa: F401
