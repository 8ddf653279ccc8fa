import pytest
from typer.testing import CliRunner

from raycap.cli import app
from tests.tiny_siglip import build_siglip


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return build_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def cli(siglip):
    def call(*arguments):
        command = [*map(str, arguments), "--set", f"audit.model={siglip}"]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return call
