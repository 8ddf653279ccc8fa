"""Ray workers that are forked from a process which has done their imports.

Ray starts a new interpreter for each actor, which then spends seconds importing Ray and torch.
Here Ray starts this script in each worker's place. As that launcher, it asks the server for a
worker and lives as long as the worker does. With --serve, the script is the server.
It imports only the standard library, so that a launcher starts in milliseconds.
"""

import argparse
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

ADDRESS, FALLBACK = "RAYCAP_FORK_SERVER", "RAYCAP_RAY_LAUNCHER"
LONGEST_ADDRESS = 107  # Of a Unix socket.
# Ray gives a worker 60 s, and `ray.init` hangs if the first ones miss it.
_SECONDS_FOR_IMPORTS = 25
_LIBRARIES = ["ray.data", "ray.train.torch", "ray.tune"]
# torch imports the first with an optimiser, and Ray the others as a worker starts.
_LIBRARIES += ["torch._dynamo", "pyarrow.json", "pydantic.v1", "ray.dag.compiled_dag_node"]
_MODEL_PACKAGES = {"raycap", "peft", "timm", "torchvision", "transformers"}


def modules_of_workers() -> list[str]:
    """The driver has built the encoder by now, so it has imported what that model needs."""
    loaded = (name for name in list(sys.modules) if name.partition(".")[0] in _MODEL_PACKAGES)
    return [*_LIBRARIES, *(name for name in loaded if not name.endswith("__main__"))]


@contextlib.contextmanager
def running(modules: Sequence[str], address: str, environment: Mapping[str, str]) -> Iterator[None]:
    """Runs a server that has imported `modules`, at the Unix socket `address`."""
    paths = os.pathsep.join(path for path in sys.path if isinstance(path, str))
    with socket.socket(socket.AF_UNIX) as listener:
        # Launchers queue here while the server imports.
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve", str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | dict(environment) | {"PYTHONPATH": paths},
            # As Ray does for its own processes: Ctrl-C is for the driver.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT}),
        )
    with server:
        try:
            yield
        finally:
            server.kill()


def launch(seconds: float = _SECONDS_FOR_IMPORTS) -> None:
    """Has the server start the worker, or else becomes Ray's own launcher."""
    if request := _request_for(sys.argv[1:]):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
            link.settimeout(seconds)
            link.connect(os.environ[ADDRESS])
            socket.send_fds(link, [b"."], [sys.stdout.fileno(), sys.stderr.fileno()])
            link.sendall(json.dumps(request).encode() + b"\n")
            if link.recv(1):
                _wait_for_other_end(link)
                return
    os.execv(sys.executable, [sys.executable, os.environ[FALLBACK], *sys.argv[1:]])


def _request_for(arguments: list[str]) -> dict[str, Any] | None:
    """None for a worker that needs another interpreter, or other code than the server has."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    flags, command = parser.parse_known_args(arguments)
    context = json.loads(flags.context or "{}")
    variables = context.pop("env_vars", None) or {}
    python = context.pop("py_executable", None) or sys.executable
    if flags.language != "PYTHON" or python != sys.executable or any(context.values()):
        return None
    # Ray expands a value with a dollar sign.
    if "PYTHONPATH" in variables or any("$" in value for value in variables.values()):
        return None
    return {"command": command, "environment": os.environ | variables, "launcher": os.getpid()}


def _wait_for_other_end(link: socket.socket) -> None:
    """A worker and its launcher each hold one end of `link` until they exit."""
    link.settimeout(None)
    with contextlib.suppress(OSError):
        link.recv(1)


def _preload(modules: list[str]) -> None:
    # Thread pools do not survive a fork. A worker sets its own number of threads.
    given = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = given or "1"
    gc.disable()
    for name in modules:
        with contextlib.suppress(ImportError):  # A worker that needs it will report it.
            importlib.import_module(name)
    gc.freeze()  # Or each worker's collector would write to the shared pages, and so copy them.
    gc.enable()
    if not given:
        del os.environ["OMP_NUM_THREADS"]


def _serve(listener: socket.socket) -> socket.socket:
    """Returns only in a child. The server exits when the driver's end of stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the workers.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        link, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return link
        link.close()
    os._exit(0)


def _become_worker(link: socket.socket) -> None:
    """Takes on what Ray gave the launcher, and runs the launcher's command."""
    import numpy as np
    import torch

    _, outputs, _, _ = socket.recv_fds(link, 1, 2)
    request = json.loads(link.makefile().readline())
    for number, opened in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(opened, number)
        os.close(opened)
    os.environ.update(request["environment"])
    launcher = Path(f"/proc/{request['launcher']}")
    os.chdir(launcher / "cwd")
    # Ray ends a worker's process group, and makes workers the first to go when memory runs out.
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        Path("/proc/self/oom_score_adj").write_text((launcher / "oom_score_adj").read_text())
    np.random.seed()
    torch.default_generator.seed()

    def end_with_launcher() -> None:
        _wait_for_other_end(link)
        os._exit(1)

    link.sendall(b".")
    threading.Thread(target=end_with_launcher, daemon=True).start()
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _preload(sys.argv[3:])
        _become_worker(_serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        launch()
