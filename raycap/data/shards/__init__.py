"""WebDataset shards."""

from raycap.data.shards.shard import Shard, read_shard
from raycap.data.shards.shard_set import ShardSet, check_size, find_shards
from raycap.data.shards.tars import DamagedShard
