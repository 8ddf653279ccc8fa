"""`prepare` keeps its encoder busy. Each encoder here waits until other work has gone on."""

import inspect
import os
import threading
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest

from raycap.config import EncoderConfig, ResourceConfig, TextConfig
from raycap.data.cache import ShardFiles
from raycap.data.images import pixels
from raycap.data.shards import Shard
from raycap.runtime import ActorStep, Capacity, Pool, pools
from raycap.runtime.pools import Nodes
from raycap.runtime.streaming import through_actors
from raycap.stages.prepare.actors import EncodeImages, ShardJob
from raycap.storage import Location
from tests.datasets import noise_bytes, plain_samples, write_tar
from tests.servers import wait_until


class WaitingEncoder:
    config = EncoderConfig(size=224)  # Batches of four.

    def __init__(self, images):
        self.images, self.decoded, self.encoded, self.most_ahead = images, 0, 0, 0

    def to_inference(self, device):
        return self

    def shape(self):
        return 1, 1

    def transform(self, content):
        self.decoded += 1
        return np.zeros(1)

    def encode(self, pixels):
        self.encoded += len(pixels)
        wait_until(lambda: self.decoded >= min(self.encoded + 4, self.images), 30, 0.001)
        self.most_ahead = max(self.most_ahead, self.decoded - self.encoded)
        return np.zeros((len(pixels), 1, 1), np.float16)


def test_one_batch_is_decoded_while_another_is_encoded(tmp_path):
    folder, encoder = Location.of(tmp_path), WaitingEncoder(22)
    write_tar(tmp_path / "0.tar", plain_samples(range(22)))
    job = ShardJob(Shard(folder / "0.tar"), ShardFiles(folder / "c", folder / "f"))
    EncodeImages(lambda: encoder, Pool(1, 1, 0, 1))(job)
    assert encoder.encoded == 22 and 4 <= encoder.most_ahead <= 8 and job.files.features.exists()


def test_an_actor_can_have_two_shards_in_hand(cluster):
    def build():
        both = threading.Barrier(2)
        return lambda item: both.wait(60)

    step = ActorStep(build, Pool(1, 0.5, 0, 1), at_once=2)
    cluster.start()
    assert sorted(cluster.actors("test", ["a", "b"], step)) == [0, 1]


def test_ray_data_accepts_a_step_on_a_gpu(shared_ray):
    """Ray checks a step when it is added. The results are not asked for, as no GPU is there."""
    results = through_actors(["a"], ActorStep(dict, Pool(1, 0, 1, 1), at_once=4), name="test")
    assert inspect.isgenerator(results)


def test_tasks_decode_for_an_actor_and_a_task_that_dies_is_repeated(cluster, tmp_path):
    folder, config, jobs = Location.of(tmp_path), EncoderConfig(size=224), []

    def decode(content, actor):
        assert os.getpid() != actor
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return pixels(content, config)

    class Corner:
        """An image's features are its first pixel."""

        def __init__(self):
            self.config, self.transform = config, partial(decode, actor=os.getpid())

        def to_inference(self, device):
            return self

        def shape(self):
            return 1, 3

        def encode(self, batch):
            return np.stack(batch)[:, 0, :1].astype(np.float16)

    images = {n: b"junk" if n == 57 else noise_bytes(n) for n in range(80)}
    for shard in range(2):
        numbers = range(40 * shard, 40 * shard + 40)
        members = [x for n in numbers for x in [(f"{n}.png", images[n]), (f"{n}.txt", b"a dog")]]
        tar = Location.of(write_tar(tmp_path / f"{shard}.tar", members))
        jobs.append(ShardJob(Shard(tar), ShardFiles(folder / "c", folder / f"f{shard}")))
    pool = Pool(1, 0.25, 0, 1, image_decoders=Pool(2, 0.25, 0, 1))
    cluster.start()
    list(cluster.actors("test", jobs, ActorStep(partial(EncodeImages, Corner, pool), pool, 2)))

    rows = [row for job in jobs for row in pq.read_table(job.files.features.path).to_pylist()]
    found = [(int(row["key"]), np.frombuffer(row["features"], np.float16).tolist()) for row in rows]
    assert found == [(n, pixels(x, config)[0, 0].tolist()) for n, x in images.items() if n != 57]
    assert b'"where": "57"' in pq.read_metadata(jobs[1].files.features.path).metadata[b"raycap"]


@pytest.mark.parametrize(
    ("capacity", "decoders"),
    [
        (Capacity((Nodes(1, 1),)), Pool(1, 0.25, 0, 1)),
        (Capacity((Nodes(8, 2), Nodes(16))), Pool(12, 0.25, 0, 1)),
        (Capacity((Nodes(8, 1), Nodes(16, 0, 8)), grows=True), Pool(32, 1, 0, 1)),
        (Capacity((Nodes(16, 0, 8),), grows=True), None),
    ],
)
def test_all_machines_decode_for_gpus_and_the_parsers_leave_room(capacity, decoders):
    pool = pools.encoders(capacity, ResourceConfig(), shards=1000)
    assert pool.image_decoders == decoders
    parsers = pools.parsers(capacity, ResourceConfig(), TextConfig(parser="stanza"), 1000)
    cpus = sum(kind.cpus * kind.count for kind in capacity.nodes)
    assert not decoders or parsers.size * parsers.cpus + decoders.cpus <= cpus
