"""raycap's own Ray: on loopback, silent towards the outside, and gone when the work ends."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import ray

from raycap.runtime import compat
from raycap.runtime.forking import can_fork, fork_server

_OBJECT_STORE_SHARE = 0.1
# Ray Train's controller polls every 2 s by default, and each epoch's report waits for it.
_QUICK_POLLS = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25"}
QUIET_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray posts one report to say that reports are off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@contextlib.contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def embedded_ray(
    worker_environment: dict[str, str], shows_output: bool = False, preload: Sequence[str] = ()
) -> Iterator[None]:
    """With `preload`, workers start with those modules imported, where forking is safe."""
    # A token of its own keeps other users of the machine out, and writes nothing into ~/.ray.
    values = QUIET_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    others = set(psutil.Process().children())
    daemons: set[psutil.Process] | None = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(values))
        stack.enter_context(compat.local_only_settings())
        home = stack.enter_context(_private_home())
        # Workers get the real home back, with its credentials and model caches.
        for_workers = _QUICK_POLLS | worker_environment | {"HOME": str(Path.home())}
        for_daemons = {"HOME": home}
        if preload and can_fork():
            for_daemons |= stack.enter_context(fork_server(preload, Path(home), for_workers))
        try:
            with environment(for_daemons):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    log_to_driver=shows_output,
                    configure_logging=False,
                    object_store_memory=int(psutil.virtual_memory().total * _OBJECT_STORE_SHARE),
                    runtime_env={"env_vars": for_workers},
                    **compat.keep_idle_workers(),
                )
            daemons = set(psutil.Process().children()) - others
            yield
        finally:
            with _uninterrupted():
                _stop(set(psutil.Process().children()) - others if daemons is None else daemons)


def _stop(daemons: set[psutil.Process]) -> None:
    processes = list(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.Error):
            processes += daemon.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        # Workers and agents outlive their raylet by seconds, or for good when they are busy.
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=2)


@contextlib.contextmanager
def _private_home() -> Iterator[str]:
    """Ray asks cloud metadata services who hosts it, unless its home holds this file."""
    with tempfile.TemporaryDirectory(prefix="raycap-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        # Packages installed with `pip install --user` are found by way of the home.
        user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        with environment({"PYTHONUSERBASE": user_base}):
            yield home


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
