"""The command as users start it, with a Ray of its own."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.datasets import TINY_RUN, as_flags

SETTINGS = TINY_RUN | {
    "train": {"batch_size": 2, "phases": [{"epochs": 400, "patience": 400}]},
    "resources": {"checkpoint_seconds": 0, "workers": 2},
}


class Command:
    def __init__(self, scenes, folder):
        self.state, self.log = folder / "runs/default/checkpoints/joint/state.json", folder / "log"
        command = [sys.executable, "-m", "raycap", "run", scenes, *as_flags(SETTINGS)]
        (folder / "home").mkdir(exist_ok=True)
        ours = ("RAY_", "GLOO_", "NCCL_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                command,
                cwd=folder,
                env=environment | {"HOME": str(folder / "home")},
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.family = set()

    def position(self):
        return json.loads(self.state.read_text())["position"] if self.state.exists() else {}

    def wait_for_step(self, step):
        deadline = time.monotonic() + 600
        while self.position().get("total_steps", 0) < step:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            self.family |= set(self.process.children(recursive=True))
            time.sleep(0.1)

    def survivors(self):
        found = []
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def addresses(self):
        for process in [self.process, *self.survivors()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                for link in process.net_connections():
                    yield from (end.ip for end in (link.laddr, link.raddr) if end)


@pytest.fixture
def start(scenes, tmp_path):
    commands = []
    yield lambda: commands.append(Command(scenes, tmp_path)) or commands[-1]
    for command in commands:
        for process in [command.process, *command.survivors()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_own_ray_keeps_to_loopback_ends_with_the_command_and_resumes(start, tmp_path):
    first = start()
    first.wait_for_step(5)
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in first.addresses()}
    assert addresses and all(address.is_loopback for address in addresses), addresses
    homes = {p.name(): Path(p.environ()["HOME"]) for p in first.process.children()}
    assert (homes["gcs_server"] / "ray_bootstrap_config.yaml").exists(), "or Ray probes for clouds"

    os.killpg(first.process.pid, signal.SIGINT)  # As a terminal's Ctrl-C does.
    assert first.process.wait(120) == 130
    assert first.survivors() == []
    assert "Traceback" not in first.log.read_text()
    assert not list((tmp_path / "home").glob("*ray*"))

    position = first.position()
    second = start()
    second.wait_for_step(position["total_steps"] + 30)
    resumed = f"resuming epoch {position['epoch'] + 1} after step {position['step']}"
    assert resumed in second.log.read_text() and "prepare:" not in second.log.read_text()
    second.process.terminate()  # As a job scheduler does.
    assert second.process.wait(120) == 143
    assert second.survivors() == []


def test_a_second_ray_in_one_process_spills_into_its_own_folder():
    program = """
import ray
from raycap.runtime.embedded import embedded_ray
for _ in range(2):
    with embedded_ray({}):
        node = ray._private.worker._global_node
        assert node.get_session_dir_path() in node._config["object_spilling_config"]
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
