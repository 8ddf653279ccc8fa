"""One Ray and one finished run serve all tests of the stages: each takes a minute to make."""

import sys

import pytest

import raycap
from raycap.cli import main
from raycap.data.scenes import write_scenes
from raycap.runtime.cluster import Cluster
from raycap.runtime.embedded import embedded_ray
from raycap.runtime.internals.fork_server import modules_of_workers
from raycap.storage import Location
from tests.datasets import TINY_RUN
from tests.models.vlm.tiny import build


@pytest.fixture(scope="session")
def shared_ray():
    build("idefics3")  # Workers start with what this process has imported.
    with embedded_ray({}, preload=["timm", "raycap.stages.pipeline", *modules_of_workers()]):
        yield


@pytest.fixture
def cluster(shared_ray, tmp_path):
    with Cluster(None, Location.of(tmp_path / "ray.log")) as joined:
        yield joined


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(folder, 60, seed=0)
    return folder


@pytest.fixture(scope="session")
def finished(shared_ray, scenes, tmp_path_factory):
    return raycap.run(scenes, storage=tmp_path_factory.mktemp("runs"), settings=TINY_RUN)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process. Returns its exit status, output and messages."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["raycap", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return (1, out, err + code) if isinstance(code, str) else (code or 0, out, err)

    return call
