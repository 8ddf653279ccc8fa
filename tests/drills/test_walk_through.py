"""The walk-through of docs/scaling.md, word for word, in a copy of the repository.

It needs the demo's encoder, which `make drills` fetches.
"""

import contextlib
import json
import os
import re
import shutil
import socket

import psutil
import pytest
import requests
from huggingface_hub.constants import HF_HOME

from raycap.runtime.embedded import QUIET_ENVIRONMENT
from tests import servers
from tests.clusters import BIN, ROOT, Process, private_home
from tests.manual import shell_blocks

pytestmark = pytest.mark.drill

S3_PORT, RAY_PORT, DASHBOARD_PORT, TENSORBOARD_PORT = 9000, 6379, 8265, 6006


@pytest.fixture
def home():
    with private_home() as folder:
        yield folder


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("raycap", "jobs"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Makefile", folder)
    (folder / ".tools/bin").mkdir(parents=True)
    (folder / ".tools/bin/minio").symlink_to(servers.minio_program())
    return folder


@pytest.fixture
def shell(checkout, home, tmp_path):
    """It stops itself before the last block, which ends the servers."""
    # If one is taken, the page's commands would talk to somebody else's server.
    for port in (S3_PORT, RAY_PORT, DASHBOARD_PORT, TENSORBOARD_PORT):
        socket.create_server(("127.0.0.1", port)).close()
    # The page must set whatever it needs, so these are not inherited.
    of_the_page = ("AWS_", "RAY_", "GLOO_", "MINIO_", "MAKE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(of_the_page)}
    environment |= {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_REPORT_URL": QUIET_ENVIRONMENT["RAY_USAGE_STATS_REPORT_URL"],
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }
    *steps, ending = shell_blocks(ROOT / "docs/scaling.md")
    script = "".join([*steps, "kill -STOP $$\n", ending])
    started = Process(["bash", "-ec", script], environment, tmp_path / "log", checkout)
    yield started
    started.kill()


def get(port, route, **options):
    reply = requests.get(f"http://127.0.0.1:{port}{route}", timeout=60, **options)
    reply.raise_for_status()
    return reply.json()


def still_running(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_the_walk_through_trains_captions_and_leaves_nothing_running(shell, checkout, home):
    def has_stopped():
        shell.members()  # If the shell fails, its servers can no longer be found through it.
        return shell.process.returncode is None and shell.process.status() == psutil.STATUS_STOPPED

    shell.wait_for(has_stopped)
    for stage in ("prepare", "train", "tune", "evaluate"):
        assert re.search(rf"^  {stage}:\n    seconds: [1-9]", shell.output(), re.MULTILINE)
    assert "Scores on 60 test images" in shell.output()

    files = (checkout / "runs/drawings-captioned").glob("*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len({row["image"] for row in rows if row["caption"]}) == len(rows) == 600

    token = (home / ".ray/auth_token").read_text().strip()
    assert token in shell.output()
    jobs = get(DASHBOARD_PORT, "/api/jobs/", headers={"Authorization": f"Bearer {token}"})
    assert [job["status"] for job in jobs] == ["SUCCEEDED"] * 3

    def shows_curves_and_trials():
        curves = get(TENSORBOARD_PORT, "/data/plugin/scalars/tags").get("tensorboard/joint", {})
        plugins = get(TENSORBOARD_PORT, "/data/plugins_listing")
        return "val/CIDEr" in curves and plugins["hparams"]["enabled"]

    servers.wait_until(shows_curves_and_trials, 60, pause=1)

    started = shell.members()
    shell.process.resume()
    shell.finish()
    with contextlib.suppress(AssertionError):  # The next line names those that are left.
        servers.wait_until(lambda: not still_running(started), 60, pause=1)
    assert still_running(started) == []
