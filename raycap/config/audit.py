# MOVED
from raycap.config.data import AuditConfig  # noqa: F401
