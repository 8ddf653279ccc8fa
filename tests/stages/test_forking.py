"""Workers from the fork server are as good as those that Ray starts itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch

from raycap.runtime.internals import can_fork, fork_server, forked_workers
from tests.servers import wait_until

pytestmark = pytest.mark.skipif(not can_fork(), reason="workers are not forked here")
WORKER = """
import os, sys, time
print("forked" if "colorsys" in sys.modules else "fresh", os.environ.get("GIVEN"), os.getpid())
sys.stdout.flush()
time.sleep(float(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with forked_workers(["colorsys"], tmp_path_factory.mktemp("fork"), {}) as variables:
        yield variables


def launch(variables, folder, seconds=0, **context):
    (folder / "worker.py").write_text(WORKER)
    flags = ["--language=PYTHON", f"--serialized-runtime-env-context={json.dumps(context)}"]
    command = [sys.executable, fork_server.__file__, folder / "worker.py", str(seconds), *flags]
    return psutil.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("context", "kind", "value"),
    [
        ({"env_vars": {"GIVEN": "a b"}, "py_executable": sys.executable}, "forked", "a b"),
        ({"env_vars": {"GIVEN": "${OMP_NUM_THREADS}"}}, "fresh", "1"),
        ({"env_vars": {"PYTHONPATH": "elsewhere"}}, "fresh", "None"),
        ({"command_prefix": ["cd", "/", "&&"]}, "fresh", "None"),
    ],
)
def test_only_a_plain_worker_is_forked(server, tmp_path, context, kind, value):
    assert launch(server, tmp_path, **context).communicate()[0].startswith(f"{kind} {value} ")


@pytest.mark.parametrize("ended", ["launcher", "worker"])
def test_a_worker_and_its_launcher_end_together(server, tmp_path, ended):
    started = launch(server, tmp_path, seconds=600)
    worker = psutil.Process(int(started.stdout.readline().split()[-1]))
    assert worker.pid != started.pid and started.poll() is None
    (started if ended == "launcher" else worker).kill()
    started.wait(60)
    wait_until(lambda: not worker.is_running())


def test_ray_starts_the_workers_if_the_server_fails(tmp_path_factory, tmp_path, monkeypatch):
    (tmp_path / "broken_module.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    with forked_workers(["broken_module"], tmp_path_factory.mktemp("fork"), {}) as variables:
        assert launch(variables, tmp_path).communicate()[0].startswith("fresh ")


def test_ray_starts_a_worker_if_the_server_is_slow(tmp_path_factory, tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time; time.sleep(600)")
    script = "from raycap.runtime.internals.fork_server import launch; launch(seconds=0.1)"
    (tmp_path / "impatient.py").write_text(script)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path), Path("no text")])
    with forked_workers(["slow_module"], tmp_path_factory.mktemp("fork"), {}) as variables:
        monkeypatch.setattr(fork_server, "__file__", tmp_path / "impatient.py")
        started = launch(variables, tmp_path)
        assert started.stdout.readline().startswith("fresh ") and started.wait(60) == 0


def test_a_path_too_long_for_a_socket_means_no_server(tmp_path):
    with forked_workers(["colorsys"], tmp_path / (100 * "x"), {}) as variables:
        assert variables == {}


def test_forked_actors_draw_their_own_numbers_and_can_use_threads(shared_ray):
    @ray.remote(num_cpus=0)
    class Actor:
        def facts(self):
            torch.set_num_threads(2)
            total = (torch.ones(512, 512) @ torch.ones(512, 512)).relu().mean().item()
            parent = Path(psutil.Process().parent().cmdline()[2]).name
            return np.random.rand(), torch.rand(1).item(), total, parent, os.environ["HOME"]

    first, second = ray.get([Actor.remote().facts.remote() for _ in range(2)])
    assert first[0] != second[0] and first[1] != second[1]
    assert first[2:] == second[2:] == (512, "fork_server.py", str(Path.home()))
