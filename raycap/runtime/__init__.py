"""Starting or joining Ray, sharing out its resources, and running work on it."""

from raycap.runtime.cluster import Cluster
from raycap.runtime.nodes import refuse_job_folder
from raycap.runtime.pools import Capacity, Pool
from raycap.runtime.streaming import ActorStep
