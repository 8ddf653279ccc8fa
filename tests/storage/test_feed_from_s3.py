"""What training fetches from S3, counted at the server."""

from collections import Counter
from dataclasses import replace

import pytest

from raycap.data.cache import NodeCache, ShardFiles
from raycap.storage import Location
from tests.datasets import photo_training
from tests.training.runner import run


@pytest.fixture
def traffic(proxy):
    """The requests for each file's content, and the bytes in their replies."""
    requests, sent, respond = Counter(), Counter(), proxy.respond

    def counting(request):
        status, headers, body = respond(request)
        if request.command == "GET":
            requests[name := request.path.rpartition("/")[2]] += 1
            sent[name] += len(body)
        return status, headers, body

    proxy.respond = counting
    return requests, sent


def train_from(bucket, tmp_path, monkeypatch, phase):
    """Trains from the disk and from S3, to the same weights. Returns each file's size."""
    local = photo_training(tmp_path, {"train.phases": [phase | {"patience": phase["epochs"]}]})
    sizes = {}

    def upload(file):
        file.copy_to(bucket / file.name)
        sizes[file.name] = file.info().size
        return bucket / file.name

    files = [ShardFiles(upload(x.captions), upload(x.features)) for x in local.data.shards]
    shards = {
        bucket / captions.name: replace(shard, location=upload(shard.location))
        for captions, shard in local.shards.items()
    }
    monkeypatch.setenv("RAYCAP_NODE_CACHE", str(tmp_path / "node"))
    data, folder = replace(local.data, shards=files), Location.of(tmp_path / "remote")
    remote = replace(local, data=data, shards=shards, folder=folder, cache=NodeCache.new())
    with remote.cache.held():
        assert run(remote) == run(local) == 3 * phase["epochs"]
    ours, expected = (x.best_model().state_dict() for x in (remote, local))
    assert all(ours[name].equal(expected[name]) for name in expected)
    return sizes


def test_ten_epochs_and_their_validation_fetch_features_once(
    bucket, traffic, tmp_path, monkeypatch
):
    sizes = train_from(bucket, tmp_path, monkeypatch, {"epochs": 10})
    for name in ("f0", "f1", "f2"):
        assert traffic[1][name] == pytest.approx(sizes[name], rel=0.02)


def test_a_live_phase_reads_each_shard_once_and_in_one_piece(
    bucket, traffic, tmp_path, monkeypatch
):
    monkeypatch.setattr("raycap.data.loader.reading.TASK_BYTES", 1)  # A task for each step.
    sizes = train_from(bucket, tmp_path, monkeypatch, {"epochs": 2, "features": "live"})
    requests, sent = traffic
    assert requests["0.tar"] == requests["1.tar"] == 1 and sent["1.tar"] == sizes["1.tar"]
