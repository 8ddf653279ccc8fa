# MOVED
from raycap.models.vision.backbones import DINOV2, SIGLIP, find_layers, keep_tokens_contiguous  # noqa: F401
