"""What Ray starts in place of a worker. It asks the fork server for one, and lives as long.

A script that imports only the standard library, so that it starts in milliseconds.
"""

import argparse
import contextlib
import json
import os
import socket
import sys
from typing import Any

ADDRESS, FALLBACK = "RAYCAP_FORK_SERVER", "RAYCAP_RAY_LAUNCHER"
# For the server's imports. Ray gives a worker 60 s, and `ray.init` hangs if the first ones miss it.
_SECONDS = 25


def request_for(arguments: list[str]) -> dict[str, Any] | None:
    """None for a worker that needs another interpreter, or other code than the server has."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    own, command = parser.parse_known_args(arguments)
    context = json.loads(own.context or "{}")
    variables = context.pop("env_vars", None) or {}
    python = context.pop("py_executable", None) or sys.executable
    is_plain = own.language == "PYTHON" and python == sys.executable and not any(context.values())
    # Ray expands a value with a dollar sign.
    if not is_plain or "PYTHONPATH" in variables or any("$" in x for x in variables.values()):
        return None
    return {"command": command, "environment": os.environ | variables, "launcher": os.getpid()}


def main(seconds: float = _SECONDS) -> None:
    if request := request_for(sys.argv[1:]):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
            link.settimeout(seconds)
            link.connect(os.environ[ADDRESS])
            socket.send_fds(link, [b"."], [sys.stdout.fileno(), sys.stderr.fileno()])
            link.sendall(json.dumps(request).encode() + b"\n")
            if link.recv(1):  # The worker has started, and holds the other end until it exits.
                link.settimeout(None)
                with contextlib.suppress(OSError):
                    link.recv(1)
                return
    os.execv(sys.executable, [sys.executable, os.environ[FALLBACK], *sys.argv[1:]])


if __name__ == "__main__":
    main()
