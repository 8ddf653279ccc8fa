import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml
from ray._private.runtime_env.packaging import create_package

from tests.clusters import ROOT


def test_the_upload_leaves_out_secrets_runs_and_data(tmp_path):
    kept = ["jobs/run.py", "jobs/mine.yaml", "raycap/data/shards.py", "raycap/text/model/a.chunker"]
    left = [".env", "jobs/.env", "jobs/.env.local", "runs/a/run.json", "data/a.jpg", "a.tar"]
    left += ["my photos/jobs/a.jpg", ".venv/a", ".git/config", "raycap/__pycache__/a.pyc"]
    for name in kept + left:
        (file := tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    excludes = yaml.safe_load((ROOT / "jobs/runtime_env.yaml").read_text())["excludes"]
    create_package(tmp_path / "checkout", tmp_path / "up.zip", False, excludes=excludes)
    assert sorted(zipfile.ZipFile(tmp_path / "up.zip").namelist()) == sorted(kept)


def test_a_job_installs_nothing_and_so_runs_on_its_clusters_ray():
    environment = yaml.safe_load((ROOT / "jobs/runtime_env.yaml").read_text())
    assert environment.keys() == {"working_dir", "excludes"}


@pytest.mark.parametrize("script", sorted(file.stem for file in (ROOT / "jobs").glob("*.py")))
def test_each_entry_point_is_its_command(script):
    command = [sys.executable, ROOT / f"jobs/{script}.py", "--help"]
    assert f"Usage: raycap {script}" in subprocess.check_output(command, text=True)


def test_storage_in_the_jobs_own_folder_is_refused(tmp_path):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg"
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    command = [sys.executable, "jobs/run.py", "photos"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and "which Ray deletes after the job" in done.stderr
