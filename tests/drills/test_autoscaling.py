"""`ray job submit` to a head without CPUs, with Ray's own autoscaler and data on S3."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests

from tests import servers
from tests.clusters import LocalCluster, run_here
from tests.datasets import TINY_RUN, as_flags

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def cluster(s3):
    with LocalCluster(s3.environment, autoscale=2, dashboard=True) as started:
        yield started


@pytest.fixture(scope="module")
def arguments(s3, shards):
    return [shards, "--storage", s3.bucket / "jobs", *as_flags(TINY_RUN)]


@pytest.fixture(scope="module")
def run(cluster, s3, arguments):
    assert workers(cluster) == []
    log = cluster.submit("jobs/run.py", *arguments).finish()
    assert "Waiting for a node" in log and "Scores on 12 test images" in log
    assert "\r" not in log
    return s3.bucket / "jobs/default"


def dashboard(cluster, route):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    reply = requests.get(cluster.dashboard + route, headers=headers, timeout=120)
    reply.raise_for_status()
    return reply.json()


def workers(cluster):
    nodes = dashboard(cluster, "/api/v0/nodes")["data"]["result"]["result"]
    return [node["state"] for node in nodes if not node["is_head_node"]]


def test_the_model_on_s3_captions_and_no_stored_file_holds_a_secret(run, s3, scenes, cluster):
    photo = next(scenes.rglob("*.png"))
    done = run_here("caption", run, photo, "--json", environment=s3.environment)
    assert json.loads(done.stdout)["caption"], done.stderr
    stored = {file.relative_to(run): file.read_bytes() for file in run.files()}
    assert {"tune/results.json", "scores.json", "logs/ray.log", "report.html"} <= set(stored)
    for name, content in stored.items():
        for secret in (servers.SECRET, servers.KEY_ID, cluster.token):
            assert secret.encode() not in content, name


def test_a_job_captions_shards_into_parquet(run, cluster, shards, s3):
    out = s3.bucket / "captions"
    assert "120 captions" in cluster.submit("jobs/caption.py", run, shards, "--out", out).finish()
    parts = [file for file in out.files() if not file.name.startswith("_")]
    rows = pa.concat_tables(pq.read_table(pa.BufferReader(f.read_bytes())) for f in parts)
    captions = dict(zip(rows["image"].to_pylist(), rows["caption"].to_pylist(), strict=True))
    assert len(captions) == rows.num_rows == 120
    for row in (run / "captions-test.json").read_json():
        assert captions[row["image_id"]] == row["caption"]


def test_the_dashboard_lists_the_job_its_datasets_and_its_training(run, cluster):
    job = next(job for job in dashboard(cluster, "/api/jobs/") if "run.py" in job["entrypoint"])
    assert job["status"] == "SUCCEEDED"
    datasets = dashboard(cluster, f"/api/data/datasets/{job['job_id']}")["datasets"]
    assert {"prepare", "train-0", "evaluate"} <= {d["dataset"].partition("_")[0] for d in datasets}
    [trained] = dashboard(cluster, "/api/train/v2/runs/v1")["train_runs"]
    assert (trained["name"], trained["status"]) == ("default", "FINISHED")


def test_the_upload_is_the_code_alone(run, cluster):
    uploads = list(cluster.home.glob("session_latest/**/runtime_resources/working_dir_files/*/"))
    assert len(uploads) > 1  # The head's, and a worker's own.
    assert {child.name for upload in uploads for child in upload.iterdir()} == {"raycap", "jobs"}


def test_submitting_again_repeats_nothing(run, cluster, arguments):
    before = (run / "scores.json").stamp()
    log = cluster.submit("jobs/run.py", *arguments).finish()
    assert "Scores on" in log and "train:" not in log
    assert (run / "scores.json").stamp() == before


def test_a_plan_that_can_never_be_scheduled_fails_the_job(cluster, arguments):
    asking = ["--name", "other", "--set", "resources.gpu=true", "--dry-run"]
    log = cluster.submit("jobs/train.py", *arguments, *asking).finish(status=1)
    assert "1 GPU worker is asked for, and Ray has up to 2 CPUs and 0 GPUs" in log


def test_the_workers_go_away_again(run, cluster):
    assert workers(cluster)
    servers.wait_until(lambda: "ALIVE" not in workers(cluster), pause=2)
