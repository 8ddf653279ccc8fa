# MOVED
from raycap.runtime.nodes import refuse_job_folder, require_shared  # noqa: F401
