"""Ray workers that are forked from a process which has done their imports.

Ray starts a new interpreter for each actor, which then spends seconds importing Ray and torch.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from raycap.runtime import compat
from raycap.runtime.forking import launcher

_LIBRARIES = ["ray.data", "ray.train.torch", "ray.tune"]
# torch imports the first with an optimiser, and Ray the others as a worker starts.
_LIBRARIES += ["torch._dynamo", "pyarrow.json", "pydantic.v1", "ray.dag.compiled_dag_node"]
_OF_MODELS = {"raycap", "peft", "timm", "torchvision", "transformers"}
_LONGEST_ADDRESS = 107  # Of a Unix socket.


def modules_of_workers() -> list[str]:
    """The driver has built the encoder by now, so it has imported what that model needs."""
    loaded = (x for x in list(sys.modules) if x.partition(".")[0] in _OF_MODELS)
    return [*_LIBRARIES, *(x for x in loaded if not x.endswith("__main__"))]


def can_fork() -> bool:
    """macOS's libraries do not survive a fork, and neither does CUDA, which an import may start."""
    import torch

    wanted = os.environ.get("RAYCAP_FORK_WORKERS") != "0"
    return wanted and sys.platform == "linux" and not torch.cuda.is_available()


@contextlib.contextmanager
def fork_server(
    modules: Iterable[str], folder: Path, environment: Mapping[str, str]
) -> Iterator[dict[str, str]]:
    """Yields the variables with which a Ray that starts inside gets its workers from the server.

    `folder` must be private, as whoever can reach the socket can run code.
    """
    address, script = str(folder / "fork"), Path(__file__).with_name("server.py")
    if len(os.fsencode(address)) > _LONGEST_ADDRESS:
        yield {}
        return
    paths = os.pathsep.join(path for path in sys.path if isinstance(path, str))
    with socket.socket(socket.AF_UNIX) as listener:
        # Launchers queue here while the server imports.
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", script, str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | dict(environment) | {"PYTHONPATH": paths},
            # As Ray does for its own processes: Ctrl-C is for the driver.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT}),
        )
    with server, compat.workers_launched_by(launcher.__file__) as original:
        try:
            yield {launcher.ADDRESS: address, launcher.FALLBACK: original}
        finally:
            server.kill()
