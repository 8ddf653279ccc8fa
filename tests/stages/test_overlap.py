"""`prepare` keeps its encoder busy. Each encoder here waits until other work has gone on."""

import threading

import numpy as np

from raycap.config import EncoderConfig
from raycap.data.cache import ShardFiles
from raycap.data.shards import Shard
from raycap.runtime import ActorStep, Pool
from raycap.stages.prepare.actors import EncodeImages, ShardJob
from raycap.storage import Location
from tests.datasets import plain_samples, write_tar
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
    assert (encoder.encoded, encoder.most_ahead) == (22, 4) and job.files.features.exists()


def test_an_actor_can_have_two_shards_in_hand(cluster):
    def build():
        both = threading.Barrier(2)
        return lambda item: both.wait(60)

    step = ActorStep(build, Pool(1, 0.5, 0, 1), at_once=2)
    cluster.start()
    assert sorted(cluster.actors("test", ["a", "b"], step)) == [0, 1]
