"""raycap's own Ray: on loopback, silent towards the outside, and gone when the work ends."""

import contextlib
import ipaddress
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from raycap.errors import RaycapError, first_line
from raycap.runtime import internals

READ_ON_IMPORT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds Ray to loopback.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would copy the working folder.
    # Given a share and not a size, Ray keeps within a container's limit, /dev/shm, and macOS's cap.
    "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION": "0.1",
}
QUIET_ENVIRONMENT = READ_ON_IMPORT | {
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


def is_on_loopback() -> bool:
    """Whether this node of Ray, running or about to start, has a loopback address."""
    import ray

    with contextlib.suppress(ValueError):  # A cluster may know its nodes by name.
        return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    return False


@contextlib.contextmanager
def embedded_ray(
    worker_environment: dict[str, str], shows_output: bool = False, preload: Sequence[str] = ()
) -> Iterator[None]:
    """With `preload`, workers start with those modules imported, where they can be forked."""
    others = set(psutil.Process().children())
    daemons: set[psutil.Process] | None = None
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(QUIET_ENVIRONMENT))
        import ray

        stack.enter_context(internals.confined_after_import())
        if not is_on_loopback():
            raise RaycapError(
                f"Ray {ray.__version__} would listen on this machine's outward address. Set "
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Ray is imported, or start Ray yourself."
            )
        _choose_token()
        home = stack.enter_context(_private_home())
        # Workers get the real home back, with its credentials and model caches.
        for_workers = worker_environment | {"HOME": str(Path.home())}
        for_daemons = internals.daemon_environment() | {"HOME": str(home)}
        for_daemons |= stack.enter_context(internals.forked_workers(preload, home, for_workers))
        try:
            with environment(for_daemons):
                _start(for_workers, shows_output)
            daemons = set(psutil.Process().children()) - others
            yield
        finally:
            with _uninterrupted():
                if daemons is None:  # Ray failed or was interrupted while it started.
                    daemons = set(psutil.Process().children()) - others
                _stop(daemons)


def _start(worker_environment: dict[str, str], shows_output: bool) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=shows_output,
            configure_logging=not shows_output,  # False drops the handlers of Ray's log.
            runtime_env={"env_vars": worker_environment},
        )
    except Exception as error:  # Ray gives its time-out no narrower type.
        raise RaycapError(
            f"Ray did not start: {first_line(error)}\nIt waits 30 seconds for its processes, which "
            "a busy machine may not manage. Nothing is lost: run the command again."
        ) from error


def _choose_token() -> None:
    """A token keeps the machine's other users out. Left to itself, Ray would write one to ~/.ray.

    Ray reads its token once in a process. So this is the user's if there is one, and it stays set.
    """
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return
    file = Path.home() / ".ray" / "auth_token"
    stored = file.read_text().strip() if os.access(file, os.R_OK) else None
    os.environ["RAY_AUTH_TOKEN"] = stored or secrets.token_hex(32)


@contextlib.contextmanager
def _private_home() -> Iterator[Path]:
    """Ray asks cloud metadata services who hosts it, unless its home has a cluster's config."""
    with tempfile.TemporaryDirectory(prefix="raycap-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        # Packages installed with `pip install --user` are found by way of the home.
        user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        with environment({"PYTHONUSERBASE": user_base}):
            yield Path(home)


def _stop(daemons: set[psutil.Process]) -> None:
    import ray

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
