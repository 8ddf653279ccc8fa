"""The validation or test images' cached features, in a form that is quick to read again."""

from raycap.data.cache.compaction import Compaction, plan_compaction
from raycap.data.cache.index import Block, DatasetIndex
from raycap.runtime.cluster import Cluster


def held_out(index: DatasetIndex, split: str, cluster: Cluster) -> list[Block]:
    if not (planned := plan_compaction(index, split)):
        return index.blocks(split)
    present = set(planned[0].files.features.parent.children())
    if missing := [one for one in planned if one.files.features not in present]:
        list(cluster.map(f"gather-{split}", Compaction.write, missing))
    return [one.block for one in planned]
