"""The two sides of the rows that run on Ray do the same work. Nothing here asserts a time."""

from dataclasses import replace

import ray

from benchmarks.speed import read_shards, workers
from benchmarks.speed.on_ray import generated_shards
from raycap.models.weights import read_tensors
from raycap.storage import Location
from tests.datasets import small_config


def test_both_readers_deliver_the_same_samples(tmp_path, cluster):
    shards = generated_shards(Location.of(tmp_path), 2, 20, (16, 12))
    samples, captions, _ = totals = read_shards.ours(shards, cluster)
    assert totals == read_shards.stock(shards)
    assert (samples, captions) == (40, 200)


def test_both_feeds_train_the_same_weights(tmp_path, shared_ray):
    training = workers.generated_training(Location.of(tmp_path), 128)
    small = replace(training, args=small_config(**{"train.batch_size": 32}).training)
    worker = workers.Worker.remote(small)
    for feed in ("ray", "memory"):
        ray.get(worker.train.remote([feed]))
    one, other = (read_tensors(Location.of(file)) for file in tmp_path.rglob("best-*"))
    assert all(one[name].equal(other[name]) for name in one)
