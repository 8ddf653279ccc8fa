# MOVED
from raycap.models.skeleton_key.decoder import Decoder, TeacherForcingOptions  # noqa: F401
