"""Who holds a run, and which settings it resumes with."""

import subprocess
import sys

import pytest
import yaml

from raycap.recipes import load_config
from raycap.runs import RunFolder
from raycap.storage import Location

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


def begun_with(tmp_path, settings):
    run = RunFolder(Location.of(tmp_path))
    run.claim(load_config("default", settings), "data", "key", None, overwrite=False)
    return run


@pytest.mark.parametrize(
    ("name", "begun", "default"),
    [
        ("follow_links", True, False),
        ("skip_damaged", True, False),
        ("max_rejected", 0.5, None),
        ("prefix_keys", True, None),
        ("split_folders", False, True),
    ],
)
def test_a_default_that_is_asked_for_replaces_what_the_run_began_with(
    tmp_path, name, begun, default
):
    run = begun_with(tmp_path, {f"data.{name}": begun})
    (recipe := tmp_path / "mine.yaml").write_text(yaml.safe_dump({"data": {name: default}}))
    asked = load_config("flat", {f"data.{name}": default}), load_config(str(recipe), {"seed": 1})
    for config in asked:
        assert getattr(run.with_stored_tolerance(config).data, name) == default
    unasked = run.with_stored_tolerance(load_config("coco", {"data.val": 9}))
    assert getattr(unasked.data, name) == begun


def test_a_run_from_before_split_folders_goes_on_without_them(tmp_path):
    run = begun_with(tmp_path, {})
    assert run.load_config().data.split_folders
    stored = yaml.safe_load(run.config.read_bytes())
    del stored["data"]["split_folders"]
    run.config.write_bytes(yaml.safe_dump(stored).encode())
    assert not run.load_config().data.split_folders
    for config in (load_config(str(run.config)), load_config(), load_config()):
        resumed = run.with_stored_tolerance(config)
        assert not resumed.data.split_folders
        run.refuse_other_settings(resumed)
        run.claim(resumed, "data", "key", None, overwrite=False)
