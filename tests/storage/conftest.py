import pytest

from raycap.storage import Location, location
from tests import servers


@pytest.fixture(autouse=True)
def fresh_clients():
    yield
    location._remote_store.cache_clear()


@pytest.fixture(scope="package")
def moto():
    with servers.moto() as url:
        yield url


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture(params=["moto", pytest.param("minio", marks=pytest.mark.programs)])
def endpoint(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(endpoint, monkeypatch):
    with servers.proxy_to(endpoint) as server:
        for name, value in servers.aws_environment(server.url).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(endpoint, proxy):
    return Location.of(servers.new_bucket(endpoint))
