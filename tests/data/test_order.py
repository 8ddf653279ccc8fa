import itertools

import numpy as np
import pytest

from raycap.data.loader import PARTITIONS, EpochSampler
from tests.datasets import prepared_index

SIZES = (300, 7, 40, 1, 64, 33, 90, 20, 55, 18)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return prepared_index(tmp_path_factory.mktemp("cache"), SIZES).blocks("train")


def keys_by_step(task):
    keys = np.empty(task.sizes().sum(), object)
    for block, rows, places in task.selections():
        keys[places] = np.array([row.key for row in block.read_parsed()])[rows]
    return [list(some) for some in np.split(keys, task.sizes().cumsum()[:-1])]


def batches(order, workers=1, first_step=0):
    """The keys of each global batch."""
    by_rank = [
        [
            keys
            for task in order.tasks(rank, workers, first_step, 200)
            for keys in keys_by_step(task)
        ]
        for rank in range(workers)
    ]
    return [list(itertools.chain(*shares)) for shares in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("size", [3, 8, 13, 157, 1000])
def test_an_epoch_is_every_image_once_in_the_same_batches_for_any_workers(blocks, size):
    order = EpochSampler.of(blocks, size, seed=1, epoch=2)
    alone = batches(order)
    everything = [f"{shard}-{i}" for shard, count in enumerate(SIZES) for i in range(count)]
    assert sorted(itertools.chain(*alone)) == sorted(everything)
    assert len(alone) == order.layout.steps
    assert {len(batch) for batch in alone[:-1]} <= {size}
    assert batches(order, workers=2) == batches(order, workers=5) == alone


def test_resuming_continues_the_same_order(blocks):
    order = EpochSampler.of(blocks, 16, seed=0, epoch=0)
    assert batches(order, workers=2, first_step=11) == batches(order)[11:]
    assert order.tasks(0, 1, order.layout.steps) == []


def test_the_order_depends_on_seed_and_epoch_alone(blocks):
    first, again, *others = (
        batches(EpochSampler.of(blocks, 16, *pair)) for pair in [(0, 0), (0, 0), (0, 1), (1, 0)]
    )
    assert first == again
    assert all(set(other[0]) != set(first[0]) for other in others)


def test_batches_mix_shards_and_a_reader_holds_few_blocks(tmp_path):
    blocks = prepared_index(tmp_path, [256] * 24).blocks("train")
    order = EpochSampler.of(blocks, 32, seed=0, epoch=0)
    tasks = order.tasks(0, 1)
    assert max(len(task.blocks) for task in tasks) <= 2 * PARTITIONS
    first = keys_by_step(tasks[0])[0]
    assert len({key.split("-")[0] for key in first}) == PARTITIONS
    # Two workers read no block twice.
    halves = [{n for s in order.tasks(rank, 2) for n in s.blocks} for rank in range(2)]
    assert not halves[0] & halves[1]


def test_one_shard_feeds_more_workers_than_there_are_shards(tmp_path):
    order = EpochSampler.of(prepared_index(tmp_path, [50]).blocks("train"), 8, seed=0, epoch=0)
    assert batches(order, workers=4) == batches(order)
    assert all(keys_by_step(order.tasks(rank, 4)[0])[0] for rank in range(4))
