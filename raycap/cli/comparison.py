# MOVED
from raycap.cli.compare import _print_tables as print_comparison  # noqa: F401
