# MOVED
from raycap.text.word_counts import SHIPPED_ROLES, WordRoles, is_english  # noqa: F401
