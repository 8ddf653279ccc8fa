"""The names that users' job commands and Serve configs hold."""

import os
import pkgutil
import runpy
import sys
from pathlib import Path

import pytest
import yaml
from ray import serve

ROOT = Path(__file__).parents[1]
APPLICATION = "raycap.web.server.deployment:application"


@pytest.mark.parametrize(
    ("script", "command"),
    [("caption", "caption-shards")]
    + [(name, name) for name in ("evaluate", "prepare", "run", "train", "tune")],
)
def test_a_job_entry_point_runs_its_command(monkeypatch, capsys, script, command):
    monkeypatch.setattr(sys, "argv", [f"{script}.py", "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / f"jobs/{script}.py"), run_name="__main__")
    assert not stop.value.code
    assert capsys.readouterr().out.startswith(f"Usage: raycap {command} ")


def test_a_serve_config_builds_its_application():
    """Users' copies of cluster/serve.yaml hold this path, these arguments and this name."""
    args = {"model": "model", "batch_size": 16, "max_requests": 64, "max_upload_mb": 20}
    application = pkgutil.resolve_name(APPLICATION)(args)
    assert isinstance(application, serve.Application)
    assert application._bound_deployment.name == "captioner"
    [shipped] = yaml.safe_load((ROOT / "cluster/serve.yaml").read_text())["applications"]
    assert shipped["import_path"] == APPLICATION


def test_a_command_keeps_torchs_threads_from_spinning_unless_the_user_chose(monkeypatch):
    from raycap import cli

    monkeypatch.setattr(cli, "app", lambda *_, **__: None)
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    cli.main()
    assert os.environ["GOMP_SPINCOUNT"] == "7"
    monkeypatch.delenv("GOMP_SPINCOUNT")
    cli.main()
    assert os.environ["GOMP_SPINCOUNT"] == "1000"
