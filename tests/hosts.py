"""Hosts on one machine, each with its own address, hostname and disk, and with no route out.

They hang on a bridge in one more namespace, `outside`, so the machine's own network is untouched.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.clusters import BIN, Process
from tests.servers import wait_until

_SUBNET = "10.213.0"
# Without the last file, Ray asks cloud metadata services who hosts it.
_BOOT = """
hostname {name} && ip link set lo up
mount -t tmpfs tmpfs {disk} && mount -t tmpfs tmpfs /dev/shm
printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' >{disk}/hosts
mount --bind {disk}/hosts /etc/hosts
printf 'provider:\\n  type: local\\n' >{disk}/ray_bootstrap_config.yaml
echo booted && exec sleep 3600
"""


class Host:
    def __init__(self, network, name, number):
        self.network, self.address = network, f"{_SUBNET}.{number}"
        script = _BOOT.format(name=name, disk=network.disk)
        self.init = network.process("unshare", "--net", "--uts", "--mount", "sh", "-ec", script)
        self.init.wait_for("booted")
        self.pid = self.init.process.pid
        self.namespace = Path(f"/proc/{self.pid}/ns/net").readlink()

    def _inside(self, command):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd", *command]

    def start(self, *command):
        return self.network.process(*self._inside(command))

    def run(self, *command):
        return self.start(*command).finish()

    def shell(self, script):
        subprocess.run(self._inside(["sh", "-ec", script]), check=True)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (
                    Path(f"/proc/{process.pid}/ns/net").readlink() == self.namespace
                )
        return found

    def runs(self, title):
        """Whether a worker of Ray's has that process title."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return any("".join(x.cmdline()).startswith(f"ray::{title}") for x in self.processes())

    def power_off(self):
        """The cable goes first, so that no peer is told."""
        if self.init.process.poll() is None:
            self.shell("ip link set eth0 down || true")
            wait_until(lambda: not [_kill(process) for process in self.processes()], 60)
            self.init.process.wait()


def _kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(signal.SIGKILL)


class Network(contextlib.ExitStack):
    def __init__(self, environment):
        super().__init__()
        # Short, since it holds Unix sockets.
        self.logs = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        self.disk, self.hosts = self.logs / "d", []
        self.disk.mkdir()
        ours = ("RAY_", "GLOO_", "NCCL_")
        self.environment = {k: x for k, x in os.environ.items() if not k.startswith(ours)}
        self.environment |= dict.fromkeys(("HOME", "TMPDIR"), str(self.disk)) | environment
        self.environment |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_worker_niceness": "0",
        }

    def __enter__(self):
        self.outside = self._boot("outside")
        self.outside.shell(
            "ip link add eth0 type bridge && ip link set eth0 up\n"
            f"ip address add {self.outside.address}/24 dev eth0"
        )
        return self

    def add_host(self, name):
        host = self._boot(name)
        self.outside.shell(
            f"ip link add {name} type veth peer name eth0 netns {host.pid}\n"
            f"ip link set {name} master eth0 up"
        )
        host.shell(f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        return host

    def process(self, *command):
        log = Path(tempfile.mkstemp(".log", dir=self.logs)[1])
        return Process(command, self.environment, log)

    def _boot(self, name):
        self.hosts.append(host := Host(self, name, len(self.hosts) + 1))
        self.callback(host.power_off)
        return host
