# MOVED
from raycap.config import TrainingArguments  # noqa: F401
