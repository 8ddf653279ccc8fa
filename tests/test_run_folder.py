"""Who holds a run."""

import subprocess
import sys

# For each name that it is sent, it starts that run, and holds it until the next name comes.
STARTER = """
import contextlib, sys
from raycap.errors import RaycapError
from raycap.runs import RunFolder
from raycap.storage import Location

with contextlib.ExitStack() as held:
    for name in sys.stdin:
        try:
            held.enter_context(RunFolder.named(Location.of(sys.argv[1]), name.strip()).locked())
            print("holds", flush=True)
        except RaycapError as error:
            print(error, flush=True)
"""


def test_of_two_processes_that_start_a_new_run_at_once_one_is_told_of_the_other(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", STARTER, tmp_path / "runs"]
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        for number in range(200):
            for process in (one, other):
                process.stdin.write(f"run-{number}\n")
            refused, holds = sorted(process.stdout.readline() for process in (one, other))
            assert holds == "holds\n" and "is working on this run" in refused
