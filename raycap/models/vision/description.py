# MOVED
from raycap.models.vision.encoder import DESCRIPTION, FORMAT_VERSION, EncoderDescription  # noqa: F401
