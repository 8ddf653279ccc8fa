# MOVED
from raycap.models.vision.backbones import Statistics, IMAGENET, processor_settings  # noqa: F401
