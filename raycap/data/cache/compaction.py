"""Validation and test images that a hash scattered over the cache, copied together.

Carved from three million images, 5,000 lie in a third of all blocks, and a block is read whole.
"""

from dataclasses import dataclass, replace

from raycap.data.cache.files import BLOCK_ROWS, ShardFiles, write_captions, write_features
from raycap.data.cache.index import Block, DatasetIndex, with_readers
from raycap.data.splits import SplitRule

# Fewer blocks than this are quickly read as they are, and so are fuller ones.
_FEWEST_BLOCKS = 64
_MOST_IMAGES_A_BLOCK = BLOCK_ROWS // 4


@dataclass(frozen=True)
class Compaction:
    sources: list[Block]
    files: ShardFiles

    @property
    def block(self) -> Block:
        """The images of all sources, in their order."""
        count = sum(source.count for source in self.sources)
        return Block(self.files, 0, None, count, SplitRule(), None)

    def write(self) -> None:
        """The features file comes last."""
        read = [source.read(reader) for source, reader in with_readers(self.sources)]
        # Keys are unique only within a shard.
        rows = [row for some in read for row in some.parsed]
        write_captions(
            self.files.captions, [replace(row, key=str(n)) for n, row in enumerate(rows)], []
        )
        grids = (grid for some in read for grid in some.features)
        _, locations, channels = read[0].features.shape
        keyed = ((str(number), grid) for number, grid in enumerate(grids))
        write_features(self.files.features, keyed, (locations, channels), [])


def plan_compaction(index: DatasetIndex, split: str) -> list[Compaction]:
    """None where the split lies together already."""
    blocks = index.blocks(split)
    if len(blocks) < _FEWEST_BLOCKS or index.size(split) > _MOST_IMAGES_A_BLOCK * len(blocks):
        return []
    groups: list[list[Block]] = []
    room = 0
    for block in blocks:
        if block.count > room:
            groups.append([])
            room = BLOCK_ROWS
        groups[-1].append(block)
        room -= block.count
    folder = blocks[0].files.features.parent / f"{index.key}-{split}"
    return [
        Compaction(group, ShardFiles(folder / f"{n}.captions.parquet", folder / f"{n}.parquet"))
        for n, group in enumerate(groups)
    ]
