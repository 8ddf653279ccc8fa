"""A Ray cluster on loopback, started as a user would, and commands that run against it."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import requests
import yaml

from raycap.runtime.embedded import QUIET_ENVIRONMENT
from tests.servers import free_port, wait_until

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
_SMALL_STORE = 200 << 20
_FAKE_HEAD = "f" * 51 + "0" * 5
# `ray start --address` insists on an outward address. This is how Ray's fake provider starts one.
_WORKER = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
sizes = dict(num_cpus=1, object_store_memory={_SMALL_STORE})
node = Node(RayParams(gcs_address=sys.argv[1], **sizes, **ports), head=False)
print("started", flush=True)
signal.pause()
"""


class Process:
    """It remembers its descendants, which outlive it when it is killed."""

    def __init__(self, command, environment, log, folder=ROOT):
        self.log, self.family = log, set()
        with log.open("w") as file:
            self.process = psutil.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=file, stderr=file
            )

    def members(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.family |= {self.process, *self.process.children(recursive=True)}
        return self.family

    def output(self):
        return self.log.read_text()

    def wait_for(self, condition):
        """A text in the output, or a function that returns something true."""

        def check():
            ended = self.process.poll() is not None
            found = condition in self.output() if isinstance(condition, str) else condition()
            assert found or not ended, self.output()
            return found

        return wait_until(check, 900, pause=0.2)

    def finish(self, status=0):
        assert self.process.wait(1200) == status, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()

    def kill(self):
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@contextlib.contextmanager
def private_home():
    """A home and temporary folder for Ray. Its path is short, since it holds Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        # Without this file, Ray asks cloud metadata services who hosts it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        yield Path(home)


class LocalCluster(contextlib.ExitStack):
    """A head without CPUs. With `autoscale`, Ray's autoscaler adds up to that many workers."""

    def __init__(self, environment, autoscale=0, dashboard=False):
        super().__init__()
        self.home = self.enter_context(private_home())
        self.token, self.dashboard = secrets.token_hex(32), dashboard
        own = {"HOME": str(self.home), "RAY_AUTH_TOKEN": self.token, "RAY_worker_niceness": "0"}
        own["RAY_AUTH_MODE"] = "token"  # The default only since Ray 2.61.
        own["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | QUIET_ENVIRONMENT | own | environment
        self.autoscale, self.nodes, self.heads_own = autoscale, [], self.home / "head"
        self.heads_own.mkdir()

    def __enter__(self):
        # A head has been seen to die in its first seconds, before raycap has any part in it.
        for tries_left in (2, 1, 0):
            try:
                self._start_head()
                break
            except BaseException as error:
                if not (tries_left and isinstance(error, AssertionError)):
                    self.close()
                    raise
                self.nodes.pop().kill()
        return self

    def _start_head(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.dashboard = self.dashboard and f"http://127.0.0.1:{free_port()}"
        flags = ["--head", "--num-cpus=0", f"--port={self.address.rpartition(':')[2]}"]
        flags += [f"--temp-dir={self.home}", f"--include-dashboard={bool(self.dashboard)}"]
        flags += [f"--ray-client-server-port={free_port()}"]
        if self.dashboard:
            flags += [f"--dashboard-port={self.dashboard.rpartition(':')[2]}"]
        fake = {}
        if self.autoscale:
            flags += [f"--autoscaling-config={self._autoscaling_file()}"]
            fake = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
            ids = ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")
            fake |= dict.fromkeys(ids, _FAKE_HEAD)
        flags += [f"--object-store-memory={_SMALL_STORE}", "--dashboard-agent-listen-port=0"]
        flags += ["--min-worker-port=0", "--max-worker-port=0"]
        self.nodes.append(head := self.start(BIN / "ray", "start", "--block", *flags, **fake))
        self.callback(lambda: print(head.output()))  # pytest shows it if a test fails.
        head.wait_for("Ray runtime started")
        if self.dashboard:
            head.wait_for(self._dashboard_is_up)
        if self.autoscale:
            log = self.home / "session_latest/logs/monitor.log"
            head.wait_for(lambda: log.exists() and "RAY_RUNNING" in log.read_text())

    def add_worker(self):
        """As root, it cannot see the folder `heads_own`, which holds drivers' temporary files."""
        script = f'mount -t tmpfs tmpfs {self.heads_own} && exec "$0" "$@"'
        apart = [] if os.geteuid() else ["unshare", "--mount", "sh", "-c", script]
        self.nodes.append(self.start(*apart, sys.executable, "-c", _WORKER, self.address))
        self.nodes[-1].wait_for("started")

    def start(self, *command, **environment):
        log = Path(tempfile.mkstemp(".log", dir=self.home)[1])
        process = Process(command, self.environment | environment, log)
        self.callback(process.kill)
        return process

    def raycap(self, *arguments):
        command = [BIN / "raycap", *arguments, "--address", self.address]
        return self.start(*command, TMPDIR=str(self.heads_own))

    def submit(self, script, *arguments):
        job = ["job", "submit", "--runtime-env", "jobs/runtime_env.yaml", "--", "python", script]
        return self.start(BIN / "ray", *job, *arguments, RAY_API_SERVER_ADDRESS=self.dashboard)

    def running(self, title):
        """Ray's workers whose process title starts so."""
        found = []
        for process in (process for node in self.nodes for process in node.members()):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * "".join(process.cmdline()).startswith(f"ray::{title}")
        return found

    def raylets(self):
        """How many nodes there are."""
        alive = []
        for process in (process for node in self.nodes for process in node.members()):
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process.name()] * (process.status() != psutil.STATUS_ZOMBIE)
        return alive.count("raylet")

    def _dashboard_is_up(self):
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(self.dashboard, timeout=60) is not None

    def _autoscaling_file(self):
        provider = "local_nodes.LocalNodeProvider"
        switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
        commands = ["initialization", "setup", "head_setup", "worker_setup"]
        commands += ["head_start_ray", "worker_start_ray"]
        worker = {"CPU": 1, "object_store_memory": _SMALL_STORE}
        config = {
            "cluster_name": "loopback",
            "max_workers": self.autoscale,
            "idle_timeout_minutes": 0.5,
            "provider": {"type": "external", "module": provider, "gcs_address": self.address}
            | dict.fromkeys([*switches, "launch_multiple"], True),
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "cpu": {"resources": worker, "node_config": {}, "max_workers": self.autoscale},
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        } | {f"{name}_commands": [] for name in commands}
        (file := self.home / "autoscaling.yaml").write_text(yaml.safe_dump(config))
        return file


def run_here(*arguments, environment):
    """raycap with no cluster."""
    command = [BIN / "raycap", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
