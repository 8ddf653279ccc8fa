# MOVED
from raycap.cli.audit import POOR_FIT  # noqa: F401
from raycap.cli.audit import audit_dataset as audit  # noqa: F401
