"""The two sides of the rows that run on Ray do the same work. Nothing here asserts a time."""

import numpy as np

from benchmarks.speed import ray_feed, read_shards, workers
from benchmarks.speed.on_ray import generated_shards
from raycap.models.generation.config import PAD
from raycap.storage import Location


def test_both_readers_deliver_the_same_samples(tmp_path, cluster):
    shards = generated_shards(Location.of(tmp_path), 2, 20, (16, 12))
    samples, captions, _ = totals = read_shards.ours(shards, cluster)
    assert totals == read_shards.stock(shards)
    assert (samples, captions) == (40, 200)


def test_the_feed_and_the_data_loader_deliver_the_same_images_and_ids(tmp_path, shared_ray):
    plan = workers.generated_training(Location.of(tmp_path), 256, shape=(1, 8))
    arrays = ray_feed.MappedArrays.of(plan, tmp_path)

    def contents(batches):
        found = []
        for features, skeleton, attributes in batches:
            found += [row.tobytes() for row in np.asarray(features)]
            for ids in (np.asarray(skeleton), np.asarray(attributes)):
                found += [row[row != PAD].tobytes() for row in ids if row[0] != PAD]
        return sorted(found)

    [ours] = map(contents, ray_feed.ours(plan, 1))
    assert ours == contents(ray_feed.data_loader(arrays, workers=0))
