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
import ray

from raycap.errors import RaycapError
from raycap.runtime import internals
from raycap.runtime.embedded import embedded_ray
from tests.datasets import TINY_RUN, as_flags

SETTINGS = TINY_RUN | {
    "train": {"batch_size": 2, "phases": [{"epochs": 400, "patience": 400}]},
    "resources": {"checkpoint_seconds": 0, "workers": 2},
}


class Command:
    def __init__(self, scenes, folder, settings, variables):
        self.state, self.log = folder / "runs/default/checkpoints/joint/state.json", folder / "log"
        command = [sys.executable, "-m", "raycap", "run", scenes, *as_flags(settings)]
        (folder / "home").mkdir(exist_ok=True)
        ours = ("RAY_", "GLOO_", "NCCL_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                command,
                cwd=folder,
                env=environment | variables | {"HOME": str(folder / "home")},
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

    def assert_confined(self):
        addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in self.addresses()}
        assert addresses and all(address.is_loopback for address in addresses), addresses
        [server] = [child for child in self.process.children() if child.name() == "gcs_server"]
        variables = server.environ()
        assert Path(variables["HOME"], "ray_bootstrap_config.yaml").exists(), "or Ray probes clouds"
        assert len(variables["RAY_AUTH_TOKEN"]) == 64


@pytest.fixture
def start(scenes, tmp_path):
    commands = []

    def start_command(settings=SETTINGS, **variables):
        commands.append(Command(scenes, tmp_path, settings, variables))
        return commands[-1]

    yield start_command
    for command in commands:
        for process in [command.process, *command.survivors()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_own_ray_keeps_to_loopback_ends_with_the_command_and_resumes(start, tmp_path):
    first = start()
    first.wait_for_step(5)
    first.assert_confined()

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


def test_a_whole_run_needs_none_of_rays_internals(start, tmp_path):
    settings = SETTINGS | {"train": {"batch_size": 2, "phases": [{"epochs": 3}]}}
    command = start(settings, RAYCAP_RAY_INTERNALS="0")
    command.wait_for_step(1)
    command.assert_confined()
    assert not any("fork_server" in " ".join(x.cmdline()) for x in command.process.children())
    assert command.process.wait(900) == 0, command.log.read_text()
    assert (tmp_path / "runs/default/report.html").exists()
    assert "Workers' logs are in" in (tmp_path / "runs/default/logs/ray.log").read_text()
    assert command.survivors() == [] and not list((tmp_path / "home").glob("*ray*"))


def test_the_internals_are_left_alone_on_an_unknown_ray(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "__version__", "2.610.0")
    for name in [name for name in sys.modules if name.startswith("ray.") and "._" in name]:
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    with internals.forked_workers(["colorsys"], tmp_path, {}) as variables:
        assert variables == internals.daemon_environment() == {}
    assert internals.train_environment(True) == internals.train_environment(False) == {}
    assert internals.serve_http_address() is None
    assert internals.count_cpus() == os.cpu_count()
    with internals.confined_after_import():
        internals.throttle_scheduler(dataset=None)


def test_a_ray_that_would_listen_outwards_is_not_started(monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(RaycapError, match=r"would listen on .* outward"), embedded_ray({}):
        pass


def test_a_program_that_imported_ray_first_gets_one_on_loopback_and_then_another(tmp_path):
    program = """
import ray
from raycap.runtime.embedded import embedded_ray
for _ in range(2):
    with embedded_ray({}):
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        assert ray.get(ray.remote(ray.util.get_node_ip_address).remote()) == "127.0.0.1"
        node = ray._private.worker._global_node
        assert node.get_session_dir_path() in node._config["object_spilling_config"]
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    environment["HOME"] = str(tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.glob("*ray*"))


def test_a_ray_that_times_out_is_an_error_and_its_store_is_sized_by_ray(monkeypatch):
    def time_out(**options):
        # Only a size that Ray works out itself keeps to a container's limit and to macOS's.
        assert "object_store_memory" not in options
        assert os.environ["RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION"] == "0.1"
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", time_out)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with pytest.raises(RaycapError, match=r"did not start: .* timed out"), embedded_ray({}):
        pass
