"""Starting or joining Ray, sharing out its resources, and running work on it."""

from raycap.runtime.capacity import Capacity, Pool
from raycap.runtime.cluster import Cluster
from raycap.runtime.shared_disk import refuse_job_folder
from raycap.runtime.status_store import StatusStore
from raycap.runtime.streaming import ActorStep
