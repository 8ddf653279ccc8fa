"""A script that imports modules once, and then forks a Ray worker for each launcher.

Usage: server.py SOCKET_FD MODULE...
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path


def preload(modules: list[str]) -> None:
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


def serve(listener: socket.socket) -> socket.socket:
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


def become_worker(link: socket.socket) -> None:
    """Take on what Ray gave the launcher, and run the launcher's command."""
    import numpy as np
    import torch

    _, outputs, _, _ = socket.recv_fds(link, 1, 2)
    request = json.loads(link.makefile().readline())
    for number, opened in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(opened, number)
        os.close(opened)
    os.environ.update(request["environment"])
    _imitate(request["launcher"])
    np.random.seed()
    torch.default_generator.seed()
    link.sendall(b".")
    threading.Thread(target=_end_with_launcher, args=[link], daemon=True).start()
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _imitate(launcher: int) -> None:
    """Ray ends a worker's process group, and makes workers the first to go when memory runs out."""
    os.chdir(f"/proc/{launcher}/cwd")
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        score = Path(f"/proc/{launcher}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)


def _end_with_launcher(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.recv(1)
    os._exit(1)


if __name__ == "__main__":
    preload(sys.argv[2:])
    become_worker(serve(socket.socket(fileno=int(sys.argv[1]))))
