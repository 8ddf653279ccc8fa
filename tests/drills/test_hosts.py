"""A job on three hosts that share nothing but a network, one of which is lost in mid-epoch."""

import json
import os
import re
import sys

import pytest

from tests import servers
from tests.datasets import TINY_RUN, as_flags
from tests.hosts import Network

pytestmark = [pytest.mark.drill, pytest.mark.skipif(os.geteuid(), reason="hosts need root")]

SETTINGS = TINY_RUN | {
    "train": {"batch_size": 2, "phases": [{"epochs": 2, "learning_rate": 0.02}]},
    "resources": {"workers": 2, "parsers": 1, "encoders": 1, "restarts": 2},
    "resources.checkpoint_seconds": 0,
}
RUN = "s3://bucket/runs/default"
AWAIT_STEP = f"""
import time
from raycap.storage import Location
state = Location("{RUN}/checkpoints/joint/state.json")
while not (state.exists() and state.read_json()["position"]["total_steps"] >= 5):
    time.sleep(0.05)
"""
READ_BACK = f"""
import json, ray.train, raycap
from raycap.storage import Location
from raycap.storage.location import as_filesystem
result, run = raycap.RunResult("{RUN}", "{RUN}/model", {{}}), Location("{RUN}")
reported = ray.train.Result.from_path(*as_filesystem(run)[::-1])
raycap.Captioner.load(result.checkpoint)
steps = (run / "checkpoints/joint/state.json").read_json()["position"]["total_steps"]
print(json.dumps([steps, list(reported.metrics_dataframe["epoch"]), len(result.tune)]))
"""


@pytest.fixture
def network():
    login = {"MINIO_ROOT_USER": servers.KEY_ID, "MINIO_ROOT_PASSWORD": servers.SECRET}
    with Network(login | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}) as made:
        address = f"{made.outside.address}:9000"
        made.environment |= servers.aws_environment(f"http://{address}")
        made.outside.run("mkdir", "-p", made.disk / "s3/bucket")
        minio = made.outside.start(
            servers.minio_program(), "server", "--address", address, made.disk / "s3"
        )
        minio.wait_for("API:")
        yield made


def start_ray(host, *flags):
    own = [f"--node-ip-address={host.address}", f"--object-store-memory={200 << 20}"]
    host.start("ray", "start", "--block", *own, *flags).wait_for("Ray runtime started")


def test_a_job_trains_across_two_hosts_loses_one_and_finishes(network, scenes):
    outside = network.outside
    head, *workers = map(network.add_host, ("head", "first", "second"))
    outside.run("raycap", "ingest", scenes, "--out", "s3://bucket/shards")
    start_ray(head, "--head", "--num-cpus=0", f"--dashboard-host={head.address}")
    for worker in workers:
        start_ray(worker, f"--address={head.address}:6379", "--num-cpus=1")
        assert worker.run("getent", "hosts", worker.run("hostname").strip()).startswith("127.0.1.1")

    submit = ["ray", "job", "submit", f"--address=http://{head.address}:8265"]
    submit += ["--runtime-env", "jobs/runtime_env.yaml", "--", "python", "jobs/run.py"]
    job = outside.start(
        *submit, "s3://bucket/shards", "--storage", "s3://bucket/runs", *as_flags(SETTINGS)
    )
    watcher = outside.start(sys.executable, "-c", AWAIT_STEP)
    job.wait_for(lambda: watcher.process.poll() == 0)
    assert all(worker.runs("RayTrainWorker") for worker in workers)
    workers[1].power_off()

    log = job.finish()
    assert re.search(r"restarted at epoch \d, step [1-9]\d*, with 1 of 2 workers", log), log
    found = outside.run(sys.executable, "-c", READ_BACK).splitlines()[-1]
    assert json.loads(found) == [2 * 48, [1, 2], 4]
