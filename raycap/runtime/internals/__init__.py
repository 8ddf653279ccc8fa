"""Everything that depends on Ray's internals. A run works without it, and only starts more slowly.

The speed-ups switch themselves off on a release of Ray that they were not tested with. The lookups
at the end find nothing where Ray has changed. RAYCAP_RAY_INTERNALS=0 turns off every use of Ray's
private modules.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import yaml

from raycap.runtime.internals import fork_server

KNOWN_RELEASES = ("2.59.", "2.60.", "2.61.")
# Earlier releases read a worker's job id on import, so their forked workers crash.
_RELEASES_THAT_FORK = ("2.61.",)
_SECONDS_A_SCHEDULER_STEP = 0.05


def _is_allowed() -> bool:
    return os.environ.get("RAYCAP_RAY_INTERNALS") != "0"


def is_enabled() -> bool:
    import ray

    return _is_allowed() and ray.__version__.startswith(KNOWN_RELEASES)


def can_fork() -> bool:
    """macOS's libraries do not survive a fork, and neither does CUDA, which an import may start."""
    import ray
    import torch

    if not (_is_allowed() and ray.__version__.startswith(_RELEASES_THAT_FORK)):
        return False
    wanted = os.environ.get("RAYCAP_FORK_WORKERS") != "0"
    return wanted and sys.platform == "linux" and not torch.cuda.is_available()


@contextlib.contextmanager
def forked_workers(
    modules: Sequence[str], folder: Path, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Yields the variables with which a Ray that starts inside gets workers that are forked.

    `folder` must be private, as whoever can reach the socket in it can run code.
    """
    address = str(folder / "fork")
    if not (modules and can_fork()) or len(os.fsencode(address)) > fork_server.LONGEST_ADDRESS:
        yield {}
        return
    from ray._private.workers import setup_worker

    with (
        fork_server.running(modules, address, environment),
        _ray_constants(SETUP_WORKER_FILENAME=fork_server.__file__),
    ):
        yield {fork_server.ADDRESS: address, fork_server.FALLBACK: setup_worker.__file__}


def daemon_environment() -> dict[str, str]:
    """Ray would end the readers between epochs, and each takes seconds of CPU to start again."""
    return {"RAY_idle_worker_killing_time_threshold_ms": "600000"} if is_enabled() else {}


def train_environment(has_dashboard: bool) -> dict[str, str]:
    """For the process that calls Ray Train."""
    if not is_enabled():
        return {}
    if has_dashboard:  # This lists the run there, at the cost of one more actor.
        return {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}
    # The controller polls every 2 s by default, and each epoch's report waits for it.
    return {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25"}


def throttle_scheduler(dataset: Any) -> None:
    """Ray Data's scheduler would spin, and take a whole core, while its consumer lags."""
    if is_enabled():
        callbacks = dataset.context.custom_execution_callback_classes
        dataset.context.custom_execution_callback_classes = [*callbacks, _throttle_class()]


@functools.cache
def _throttle_class() -> type:
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Throttle(ExecutionCallback):
        last_step = 0.0

        def on_execution_step(self, executor: Any) -> None:
            time.sleep(max(self.last_step + _SECONDS_A_SCHEDULER_STEP - time.monotonic(), 0))
            self.last_step = time.monotonic()

    return Throttle


def count_cpus() -> int:
    """For a plan that is made before Ray starts. Only Ray's count heeds a container's limit."""
    if not is_enabled():
        return os.cpu_count() or 1
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def serve_http_address() -> tuple[str, int] | None:
    """The host and port of a Ray Serve that is already running, if they can be known."""
    if not is_enabled():
        return None
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def confined_after_import() -> contextlib.AbstractContextManager[None]:
    """Does what `embedded.READ_ON_IMPORT` does, for a program that has imported Ray already.

    It is tried on any release, since the caller checks the outcome and would otherwise stop.
    """
    return _ray_constants(ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)


@contextlib.contextmanager
def _ray_constants(**values: Any) -> Iterator[None]:
    """Replaces those of the constants that this Ray has."""
    module = sys.modules.get("ray._private.ray_constants")
    constants = vars(module) if module and _is_allowed() else {}
    before = {name: constants[name] for name in values if name in constants}
    constants.update({name: values[name] for name in before})
    try:
        yield
    finally:
        constants.update(before)


def is_head(node: dict[str, Any]) -> bool:
    return "node:__internal_head__" in node["Resources"]


def autoscaler_config(gcs_port: str) -> dict[str, Any]:
    """The file that this machine's autoscaler was started with. The port tells two Rays apart."""
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or [])
        file = flags.get("--autoscaling-config")
        if file and flags.get("--gcs-address", "").endswith(f":{gcs_port}"):
            return yaml.safe_load((Path(process.cwd()) / Path(file).expanduser()).read_bytes())
    return {}


def mode_of(algorithm: Any) -> str | None:
    """Of a searcher or a scheduler of Tune's. Only a searcher has a public attribute for it."""
    return getattr(algorithm, "mode", getattr(algorithm, "_mode", None))
